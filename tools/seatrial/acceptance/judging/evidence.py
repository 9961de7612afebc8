# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What a judge is given, and what it gives back."""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic

import msgspec

from seatrial.acceptance.hosts.devices import Device
from seatrial.acceptance.measurements import Header, Lost, Measured, Rank, Ranks, Reading, Request
from seatrial.base.errors import Failure
from seatrial.protocol import Failed, Kind
from seatrial.results.result import FAIL, WARN, Check
from seatrial.spec.contract import Contract

_MARGIN_ON_ACCELERATOR, _MARGIN_ON_CPU, _QUICK_MARGIN_ON_ACCELERATOR, _QUICK_MARGIN_ON_CPU = 0.1, 0.12, 0.17, 0.7


@dataclass(frozen=True, slots=True)
class Outcome(Generic[Reading]):
    """A measurement, decoded."""

    request: Any
    round: int
    ranks: Ranks
    readings: list[Reading]
    failure: Failed | None


@dataclass(frozen=True)
class Judgement:
    """One row of the result, and whom it holds for. A rank that it does not list as passed has not passed."""

    check: Check
    passed: Collection[Rank] = ()
    unjudged: Mapping[Rank, str] = field(default_factory=dict)
    """Why, for ranks that were measured. For any other rank that has not failed, the run is incomplete."""
    wants_repeat: bool = False


@dataclass
class Evidence:
    """What is known of the cluster, and the measurements of one check."""

    header: Header
    contract: Contract
    all_hosts: list[str]
    devices: dict[Rank, Device] = field(default_factory=dict)
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What each host said in the survey, once that is over."""
    lost: dict[str, Lost] = field(default_factory=dict)
    restarts: int = 0
    left_out: set[str] = field(default_factory=set)
    measured: list[Measured] = field(default_factory=list)
    decoded: dict[int, Outcome[Any]] = field(default_factory=dict)

    @property
    def per_node(self) -> int:
        return self.header.per_node

    @property
    def hosts(self) -> list[str]:
        """Those that take part in this check."""
        return [host for host in self.all_hosts if host not in self.lost and host not in self.left_out]

    @property
    def ranks(self) -> Ranks:
        return self.ranks_of(self.hosts)

    @property
    def any_device(self) -> Device:
        return next(device for rank, device in self.devices.items() if rank.host not in self.lost or not self.hosts)

    @property
    def on_cpu(self) -> bool:
        return not self.devices or self.any_device.on_cpu

    @property
    def is_quick(self) -> bool:
        return self.header.plan.is_quick

    @property
    def least_margin(self) -> float:
        """How far below its peers a part may always be. CPUs are shared with the rest of the machine, and vary more."""
        if self.is_quick:
            return _QUICK_MARGIN_ON_CPU if self.on_cpu else _QUICK_MARGIN_ON_ACCELERATOR
        return _MARGIN_ON_CPU if self.on_cpu else _MARGIN_ON_ACCELERATOR

    @property
    def slowness(self) -> str:
        """The status of a finding about speed."""
        return WARN if self.is_quick else FAIL

    def ranks_of(self, hosts: Iterable[str]) -> Ranks:
        return tuple(Rank(host, local_rank) for host in hosts for local_rank in range(self.per_node))

    def by_switch(self, hosts: Iterable[str]) -> list[str]:
        """Where no scheduler tells the switches, they keep their order."""
        return sorted(hosts, key=lambda host: self.devices[Rank(host)].switch or "")

    def name(self, rank: Rank) -> str:
        return rank.host if self.per_node == 1 else f"rank {rank.local_rank} on {rank.host}"

    def outcomes(self, kind: type[Request[Reading]]) -> list[Outcome[Reading]]:
        """Of one probe, without the failures that the loss of a host or the end of the run explains."""
        of_probe = (each for each in self.measured if each.probe == kind.probe and not self.is_void(each))
        return [self._decode(each, kind) for each in of_probe]

    def readings(self, kind: type[Request[Reading]]) -> dict[Rank, Reading]:
        """Each rank's last."""
        outcomes = self.outcomes(kind)
        return {rank: each for outcome in outcomes for rank, each in zip(outcome.ranks, outcome.readings, strict=False)}

    def is_void(self, measured: Measured) -> bool:
        if measured.failure is None:
            return False
        return measured.failure.kind in (Kind.LOST, Kind.INTERRUPTED) or self.has_lost(measured.ranks)

    def has_lost(self, ranks: Iterable[Rank]) -> bool:
        return bool(self.lost) and any(rank.host in self.lost for rank in ranks)

    def of_round(self, number: int) -> "Evidence":
        return replace(self, measured=[each for each in self.measured if each.round == number])

    def _decode(self, measured: Measured, kind: type[Request[Reading]]) -> Outcome[Reading]:
        if id(measured) not in self.decoded:
            request, failure = _decoder(kind).decode(measured.request), measured.failure
            try:
                readings = [_decoder(kind.reading).decode(each) for each in measured.readings]
            except msgspec.ValidationError as error:  # JSON has null for NaN.
                readings, failure = [], Failure(f"its reading is unusable ({error})").event()
            self.decoded[id(measured)] = Outcome(request, measured.round, measured.ranks, readings, failure)
        return self.decoded[id(measured)]


@functools.cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


def hosts_of(ranks: Iterable[Rank]) -> list[str]:
    return list(dict.fromkeys(rank.host for rank in ranks))
