# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What a check measures with. It records every reading, and every failure to get one."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from seatrial.acceptance.agents.messages import Reply
from seatrial.acceptance.judging.evidence import Evidence
from seatrial.acceptance.judging.verdict import Verdict
from seatrial.acceptance.measurements import Measured, Rank, Ranks, Record, Request, raw
from seatrial.acceptance.plan import MOST_ROUNDS, QUICK, Durations, Fleet, Plan
from seatrial.base.errors import Failure
from seatrial.launch.session import Session
from seatrial.protocol import Kind
from seatrial.spec.contract import SiteCheck

_TIME_LIMIT_IN_PATIENCES = 5
_LARGEST_BLOCK = 1 << 30
_TRIES = 2
Part = TypeVar("Part")


class OutOfTime(Exception):
    """The budget ended during a check."""


class Cluster(Protocol):
    """All that measuring needs of a cluster. Tests put a simulated one behind it."""

    def now(self) -> float:
        """Seconds since the start."""

    def contact(self, rank: Rank) -> tuple[str, int]:
        """An address and a free port."""

    def await_ready(self, limit: float) -> None:
        """Until every rank can take a request, or its host is recorded as lost."""

    def run(self, groups: Sequence[Ranks], request: Request[Any], block: int, limit: float) -> Iterator[Reply]:
        """All at once. The groups are disjoint."""


@dataclass
class Measurer:
    cluster: Cluster
    verdict: Verdict
    record: Callable[[Record], None]
    folder: Path = Path()
    session: Session | None = None
    site_checks: Sequence[SiteCheck] = ()
    """With their commands as they were written. The records have only a digest."""
    durations: Durations = QUICK
    end: float = math.inf
    round: int = 0
    failures: collections.Counter[Ranks] = field(default_factory=collections.Counter)
    """In the check in hand."""

    @property
    def plan(self) -> Plan:
        return self.evidence.header.plan

    @property
    def evidence(self) -> Evidence:
        return self.verdict.evidence

    @property
    def seconds_left(self) -> float:
        return self.end - self.cluster.now()

    @property
    def fleet(self) -> Fleet:
        evidence = self.evidence
        nics = len(evidence.any_device.nics) if evidence.devices else 1
        return Fleet(
            len(evidence.hosts), evidence.per_node, evidence.on_cpu, math.ceil(evidence.per_node / (nics or 1))
        )

    @property
    def block(self) -> int:
        """Bytes of the largest tensor that a probe uses on an accelerator: a power of two that suits the smallest."""
        sixteenth = min((device.memory for device in self.evidence.devices.values()), default=0) // 16
        return min(_LARGEST_BLOCK, 1 << max(sixteenth.bit_length() - 1, 0))

    def run(
        self, groups: Iterable[Ranks], request: Request[Any], limit: float, tries: int = 1, *, is_resumable: bool = True
    ) -> list[Ranks]:
        """Returns the groups that answered. One that only lost its step with another host runs again, if it may."""
        waiting, answered, asked = list(groups), [], raw(request.for_the_record())
        while waiting:
            self.cluster.await_ready(min(self.seconds_left, _TIME_LIMIT_IN_PATIENCES * self.plan.patience))
            if (left := self.seconds_left) <= 0:
                raise OutOfTime
            present, waiting = [group for group in waiting if not self.evidence.has_lost(group)], []
            for reply in self.cluster.run(present, request, self.block, min(limit, left)):
                failure = reply.failure
                if failure and failure.kind is Kind.USAGE:
                    raise failure
                if reply.is_overdue and left < limit:
                    failure = Failure("the budget ended", kind=Kind.INTERRUPTED)
                now, event = round(self.cluster.now(), 2), failure.event() if failure else None
                self.record(Measured(request.probe, asked, self.round, now, reply.ranks, reply.readings, event))
                if failure is None:
                    answered.append(reply.ranks)
                elif failure.kind in (Kind.LOST, Kind.INTERRUPTED):
                    waiting += [reply.ranks] if is_resumable else []
                else:
                    self.failures[reply.ranks] += 1
                    waiting += [reply.ranks] if self.failures[reply.ranks] < tries else []
        return answered

    def apart(self, groups: Iterable[Ranks], request: Request[Any], seconds: float) -> None:
        """Groups that each lie inside one host. One that crashes or hangs gets one more try in this check."""
        untried = [group for group in groups if self.failures[group] < _TRIES]
        self.run(untried, request, seconds + self.fleet.join_pair + self.plan.patience, _TRIES)

    def alone(self, request: Request[Any], seconds: float, ranks: Iterable[Rank] | None = None) -> None:
        self.apart([(rank,) for rank in (self.evidence.ranks if ranks is None else ranks)], request, seconds)

    def on_each_host(self, request: Request[Any], seconds: float) -> None:
        self.alone(request, seconds, map(Rank, self.evidence.hosts))

    def together(self, ranks: Ranks, request: Request[Any], seconds: float = 0.0, most: int | None = None) -> bool:
        """In one group; or in groups of neighbours, each under twice `most`. Returns whether all answered."""
        return self.in_groups([tuple(part) for part in _split(ranks, most or len(ranks))], request, seconds)

    def in_groups(self, groups: Sequence[Ranks], request: Request[Any], seconds: float = 0.0) -> bool:
        """Returns whether all answered."""
        limit = seconds + self.fleet.join_all + _TIME_LIMIT_IN_PATIENCES * self.plan.patience
        return len(self.run(groups, request, limit)) == len(groups)

    def among_neighbours(self, hosts: Iterable[str], least: int) -> list[Ranks]:
        """Groups of that many hosts, or of fewer than twice as many, in the order of their switches."""
        ordered = self.evidence.by_switch(hosts)
        return [self.evidence.ranks_of(part) for part in _split(ordered, least)]

    def until_sure(self, measure: Callable[[], None], *, always: bool = False) -> None:
        """All parts are measured again, since only speeds from the same minutes can be compared."""
        measure()
        while self.round + 1 < MOST_ROUNDS and (always or any(each.wants_repeat for each in self.verdict.judgements())):
            self.round += 1
            measure()


def _split(parts: Sequence[Part], least: int) -> list[Sequence[Part]]:
    count = max(1, len(parts) // least)
    return [parts[each * len(parts) // count : (each + 1) * len(parts) // count] for each in range(count)]
