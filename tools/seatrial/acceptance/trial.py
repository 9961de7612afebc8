# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What a check is, and what it is given."""

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seatrial.acceptance.crew import Crew, Outcome, Seats
from seatrial.acceptance.orders import Answer, Order, Seat
from seatrial.acceptance.plan import Fleet, Plan
from seatrial.acceptance.stations import Station
from seatrial.base.console import some
from seatrial.launch.session import Session
from seatrial.protocol import Kind
from seatrial.results.findings import Component, Finding
from seatrial.results.result import FAIL, WARN, Check
from seatrial.spec.floors import Floors, published_floors

_TIME_LIMIT_IN_PATIENCES = 5
_LARGEST_BLOCK = 1 << 30
_MARGIN_ON_ACCELERATOR, _MARGIN_ON_CPU, _QUICK_MARGIN_ON_ACCELERATOR, _QUICK_MARGIN_ON_CPU = 0.07, 0.12, 0.17, 0.7


class OutOfTime(Exception):
    """The budget ended during a check."""


class Stage(enum.Enum):
    PARTS = enum.auto()
    """Measures hosts alone or in pairs, and confirms its own suspects."""
    WHOLE = enum.auto()
    """Runs on all the hosts that are not to blame so far."""
    AFTERWARDS = enum.auto()
    """Asks every host what the load has done to it."""
    LAUNCHES = enum.auto()
    """Launches jobs of its own, once the agents have gone."""


@dataclass
class Trial:
    crew: Crew
    stations: dict[Seat, Station]
    plan: Plan
    patience: float
    """Seconds for which a rank may be silent."""
    contract: Floors = field(default_factory=Floors)
    folder: Path = Path()
    session: Session | None = None
    case_flags: Sequence[str] = ()
    """For a check that launches a case."""
    inject: str | None = None
    floors_judged: set[str] = field(default_factory=set)
    left_out: set[str] = field(default_factory=set)
    end: float = math.inf
    link_rate: float | None = None
    """GB/s of the slowest path that is still in use, once it is known."""

    @property
    def hosts(self) -> list[str]:
        return [host for host in self.crew.hosts if host not in self.left_out]

    @property
    def seats(self) -> Seats:
        return self.seats_of(self.hosts)

    @property
    def any_station(self) -> Station:
        return self.stations[self.seats_of(self.hosts[:1])[0]] if self.hosts else next(iter(self.stations.values()))

    @property
    def on_cpu(self) -> bool:
        return self.any_station.on_cpu

    @property
    def fleet(self) -> Fleet:
        return fleet_of(len(self.hosts), self.crew.per_node, self.any_station)

    @property
    def block(self) -> int:
        """Bytes of the largest tensor that a probe uses on an accelerator: a power of two that suits the smallest."""
        sixteenth = min(station.memory for station in self.stations.values()) // 16
        return min(_LARGEST_BLOCK, 1 << max(sixteenth.bit_length() - 1, 0))

    @property
    def least_margin(self) -> float:
        """How far below its peers a part may always be. CPUs are shared with the rest of the machine, and vary more."""
        if self.plan.is_quick:
            return _QUICK_MARGIN_ON_CPU if self.on_cpu else _QUICK_MARGIN_ON_ACCELERATOR
        return _MARGIN_ON_CPU if self.on_cpu else _MARGIN_ON_ACCELERATOR

    @property
    def slowness(self) -> str:
        """The status of a finding about speed."""
        return WARN if self.plan.is_quick else FAIL

    def seats_of(self, hosts: Iterable[str]) -> Seats:
        return tuple(Seat(host, rank) for host in hosts for rank in range(self.crew.per_node))

    def name(self, seat: Seat) -> str:
        return seat.host if self.crew.per_node == 1 else f"rank {seat.local_rank} on {seat.host}"

    def floor(self, key: str, station: Station | None = None) -> float | None:
        """The contract's; or else, given a station, what is published for its device. Ask only to apply it."""
        self.floors_judged.add(key)
        published = published_floors(station.name) if station and not station.on_cpu else Floors()
        found: float | None = getattr(self.contract, key) or getattr(published, key)
        return found

    def run(self, work: Sequence[tuple[Seats, Order[Answer]]], limit: float) -> list[Outcome[Answer]]:
        left = self.end - self.crew.now()
        if left <= 0:
            raise OutOfTime
        outcomes = self.crew.run(work, min(limit, left)) if work else []
        for outcome in outcomes:
            if outcome.overdue and left < limit:
                raise OutOfTime
            if outcome.failure and outcome.failure.kind is Kind.USAGE:
                raise outcome.failure
        return outcomes

    def alone(
        self, order: Order[Answer], seconds: float, seats: Sequence[Seat] | None = None
    ) -> tuple[dict[Seat, Answer], list[Finding]]:
        """Every seat by itself. Returns the answers, and a finding for each that crashed or hung."""
        outcomes = self.run(
            [((seat,), order) for seat in (self.seats if seats is None else seats)], seconds + self.patience
        )
        return {each.seats[0]: each.answers[0] for each in outcomes if each.answers}, self.mishaps(outcomes)

    def together(self, order: Order[Answer], seconds: float = 0.0, most: int | None = None) -> list[Outcome[Answer]]:
        """All seats in one group; or in groups of neighbours, each under twice `most`. A failure is raised."""
        seats = self.seats
        count = max(1, len(seats) // most) if most else 1
        groups = [seats[part * len(seats) // count : (part + 1) * len(seats) // count] for part in range(count)]
        limit = seconds + self.fleet.join_all + _TIME_LIMIT_IN_PATIENCES * self.patience
        outcomes = self.run([(group, order) for group in groups], limit)
        if failure := next((outcome.failure for outcome in outcomes if outcome.failure), None):
            raise failure
        return outcomes

    def mishaps(self, outcomes: Sequence[Outcome[Answer]]) -> list[Finding]:
        """Of groups that lie inside one host. A lost host is reported elsewhere."""
        failed = {
            each.seats[0]: each.failure.message
            for each in outcomes
            if each.failure and each.failure.kind is not Kind.LOST
        }
        if (
            failed
            and len(failed) == len(outcomes)
            and not any(each.failure and each.failure.hosts for each in outcomes)
        ):
            return self.blame_together((), tuple(failed), next(iter(failed.values())), "it to finish")
        action = "Look at ranks.log and at the host's kernel log."
        return self.blame(failed, len(outcomes), "it to finish", action)

    def blame(self, faults: dict[Seat, str], among: int, expected: str, action: str) -> list[Finding]:
        """A finding for each seat. If all of several hosts do the same wrong, it is no host that is at fault."""
        if not faults:
            return []
        hosts = list(dict.fromkeys(seat.host for seat in faults))
        if len(faults) == among and len(hosts) > 1:
            advice = "All do it, so suspect the software or its settings."
            return [
                Finding(Component.FLEET, "every rank", next(iter(faults.values())), expected, advice, [], hosts[:2])
            ]
        part = Component.HOST if self.on_cpu else Component.DEVICE
        return [Finding(part, self.name(seat), what, expected, action, [seat.host]) for seat, what in faults.items()]

    def blame_together(self, seats: Iterable[Seat], among: Seats, measured: str, expected: str) -> list[Finding]:
        """For a fault that showed in a group, and began at `seats`. None or all of them means that nobody is named."""
        origins = list(seats)
        if 0 < len(origins) < len(among):
            hosts = list(dict.fromkeys(seat.host for seat in origins))
            action = "Drain the host, and test its devices and NICs."
            return [Finding(Component.HOST, some(map(self.name, origins)), measured, expected, action, hosts)]
        action = "No one rank is its origin, so suspect the software or the fabric."
        return [Finding(Component.FLEET, f"all {len(among)} ranks", measured, expected, action)]


@dataclass(frozen=True)
class Procedure:
    name: str
    summary: str
    run: Callable[[Trial], list[Check]]
    stage: Stage
    probes: tuple[str, ...] = ()
    """For the agents to import ahead."""
    in_test: bool = True
    """Otherwise `seatrial test` runs it only on request."""


def fleet_of(hosts: int, per_node: int, station: Station) -> Fleet:
    return Fleet(hosts, per_node, station.on_cpu, math.ceil(per_node / max(1, len(station.nics))))
