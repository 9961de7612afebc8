# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What the launcher and its agents tell each other. An agent stands in for one rank, and runs probes on request."""

from typing import ClassVar, Generic, NamedTuple, TypeVar

import msgspec

from seatrial.protocol import Failed, Heartbeat

Answer = TypeVar("Answer")
# So that the launcher is still heard through a path that loses full-sized packets.
SEGMENT_BYTES = 1000


class Seat(NamedTuple):
    host: str
    local_rank: int = 0


class Order(msgspec.Struct, Generic[Answer], frozen=True):
    """What to measure. `probe` names the module of `seatrial.probes` that does it."""

    probe: ClassVar[str]
    answer: ClassVar[object]
    """The type that `Answer` stands for, to decode it by."""


class Group(msgspec.Struct, frozen=True):
    """A process group of its own for some seats, so that a hang among them costs the others nothing."""

    number: int
    rank: int
    size: int
    host: str
    address: str
    port: int
    device: str
    timeout: float
    folder: str


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Assignment(_Message, frozen=True):
    number: int
    probe: str
    order: msgspec.Raw
    new_group: Group | None
    block: int
    fault: str | None = None


class Abandon(_Message, frozen=True):
    pass


class Dismiss(_Message, frozen=True):
    verdict: str
    exit_code: int


class Joined(_Message, frozen=True):
    token: str
    node: int
    local_rank: int
    host: str


class Ready(_Message, frozen=True):
    port: int
    """Free, for the next group that meets at this agent."""
    error: str | None = None


class Done(_Message, frozen=True):
    number: int
    answer: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(b"null"))
    failure: Failed | None = None
    exit_code: int = 0


ToAgent = Assignment | Abandon | Dismiss
FromAgent = Joined | Ready | Heartbeat | Done
