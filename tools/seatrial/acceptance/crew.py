# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Runs a probe on groups of seats, all groups at once, each under a time limit."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol

import msgspec

from seatrial.acceptance import orders
from seatrial.acceptance.orders import Answer, Order, Seat
from seatrial.acceptance.roster import Roster
from seatrial.base.console import some, tell
from seatrial.base.errors import Failure
from seatrial.launch.blame import Rank, blame
from seatrial.protocol import Kind

Seats = tuple[Seat, ...]
_LAST_WORDS_SECONDS, _SECONDS_BETWEEN_REMARKS = 3.0, 60


@dataclass(frozen=True)
class Outcome(Generic[Answer]):
    seats: Seats
    answers: list[Answer] = field(default_factory=list)
    """One for each seat, unless it failed."""
    failure: Failure | None = None
    overdue: bool = False


class Crew(Protocol):
    """All that the checks need of a cluster. Tests put a simulated one behind it."""

    per_node: int

    @property
    def hosts(self) -> list[str]:
        """Those that are still there."""

    @property
    def lost(self) -> dict[str, str]: ...

    def now(self) -> float: ...

    def contact(self, seat: Seat) -> tuple[str, int]:
        """An address and a free port."""

    def run(self, work: Sequence[tuple[Seats, Order[Answer]]], limit: float) -> list[Outcome[Answer]]:
        """The groups are disjoint. One that ran together last time keeps its process group."""


@dataclass
class _Running:
    seats: Seats
    reports: dict[Seat, orders.Done] = field(default_factory=dict)
    failed_at: float = math.inf


class LiveCrew:
    def __init__(self, roster: Roster, device: str, patience: float, folder: Path) -> None:
        self.per_node = roster.per_node
        self.fault_for: Callable[[Seat], str | None] = lambda _seat: None
        self.block = 0
        """`Trial.block`, once the devices are known."""
        self._roster, self._device, self._patience = roster, device, patience
        self._folder = str(folder)
        self._group_of: dict[Seat, Seats] = {}
        self._assignments = 0

    @property
    def hosts(self) -> list[str]:
        return self._roster.hosts

    @property
    def lost(self) -> dict[str, str]:
        return self._roster.lost

    def now(self) -> float:
        return time.monotonic()

    def contact(self, seat: Seat) -> tuple[str, int]:
        agent = self._roster.agents.get(seat)
        return self._roster.addresses[seat.host], (agent.port if agent else None) or 0

    def run(self, work: Sequence[tuple[Seats, Order[Answer]]], limit: float) -> list[Outcome[Answer]]:
        outcomes = self._run_once(work, limit)
        if not (restarted := self._roster.muster(limit + self._patience)):
            return outcomes
        for seats in {seats for seat, seats in self._group_of.items() if seat.host in restarted}:
            self._dissolve(seats)
        again = [
            (seats, order)
            for (seats, order), outcome in zip(work, outcomes, strict=True)
            if outcome.failure and any(seat.host in restarted for seat in seats)
        ]
        repeated = {outcome.seats: outcome for outcome in self._run_once(again, limit)}
        return [repeated.get(outcome.seats, outcome) for outcome in outcomes]

    def rest(self) -> None:
        """Free the devices."""
        for seats in set(self._group_of.values()):
            self._dissolve(seats)

    def _run_once(self, work: Sequence[tuple[Seats, Order[Answer]]], limit: float) -> list[Outcome[Answer]]:
        self._assignments += 1
        groups = [_Running(seats) for seats, _ in work]
        running = {seat: group for group in groups for seat in group.seats}
        for seats, _ in work:
            for seat in seats:
                if self._group_of.get(seat, seats) != seats:
                    self._dissolve(self._group_of[seat])
        for seats, order in work:
            self._assign(seats, order)
        began, waiting, remarks = self.now(), groups, 0
        while waiting and (elapsed := self.now() - began) < limit:
            if elapsed > (remarks + 1) * _SECONDS_BETWEEN_REMARKS:
                remarks += 1
                tell(f"  {len(waiting)} of {len(groups)} are still at it, after {elapsed:.0f} s")
            for seat, done in self._roster.listen():
                if done.number == self._assignments and (group := running.get(seat)):
                    group.reports.setdefault(seat, done)
                    group.failed_at = min(group.failed_at, self.now() if done.exit_code else math.inf)
            waiting = [group for group in waiting if not self._is_over(group)]
        return [self._outcome(group, order, limit) for group, (_, order) in zip(groups, work, strict=True)]

    def _assign(self, seats: Seats, order: Order[Answer]) -> None:
        is_new, encoded = seats[0] not in self._group_of, msgspec.Raw(msgspec.json.encode(order))
        address, port = self.contact(seats[0])
        for rank, seat in enumerate(seats):
            group = orders.Group(
                self._assignments,
                rank,
                len(seats),
                seat.host,
                address,
                port,
                self._device,
                self._patience,
                self._folder,
            )
            self._group_of[seat] = seats
            new_group, fault = group if is_new else None, self.fault_for(seat)
            self._send(seat, orders.Assignment(self._assignments, order.probe, encoded, new_group, self.block, fault))

    def _is_over(self, group: _Running) -> bool:
        if len(group.reports) == len(group.seats) or self.now() > group.failed_at + _LAST_WORDS_SECONDS:
            return True
        return bool(self.lost) and any(seat.host in self.lost for seat in group.seats)

    def _outcome(self, group: _Running, order: Order[Answer], limit: float) -> Outcome[Answer]:
        seats, reports = group.seats, group.reports
        if len(reports) == len(seats) and group.failed_at == math.inf:
            return Outcome(seats, [msgspec.json.decode(reports[seat].answer, type=order.answer) for seat in seats])
        self._dissolve(seats)
        if gone := list(dict.fromkeys(seat.host for seat in seats if seat.host in self.lost)):
            return Outcome(seats, failure=Failure(f"{some(gone)} {self.lost[gone[0]]}", kind=Kind.LOST, hosts=gone))
        ranks = [
            Rank(
                seat.local_rank if len(seats) == 1 else number,
                seat.host,
                joined=True,
                exit_code=done.exit_code,
                failure=Failure.of(done.failure) if done.failure else None,
            )
            for number, seat in enumerate(seats)
            if (done := reports.get(seat))
        ]
        if failure := blame(ranks, []):
            # All ranks report the first failure, and only some can add what NCCL said of it.
            told = (rank.failure.message for rank in ranks if rank.failure)
            lead = failure.message.partition("\n")[0]
            failure.message = max((failure.message, *(each for each in told if each.startswith(lead))), key=len)
            return Outcome(seats, failure=failure)
        return Outcome(seats, failure=Failure(f"it did not finish within {limit:.0f} s", kind=Kind.HANG), overdue=True)

    def _dissolve(self, seats: Seats) -> None:
        for seat in seats:
            self._group_of.pop(seat, None)
            self._send(seat, orders.Abandon())

    def _send(self, seat: Seat, message: orders.ToAgent) -> None:
        if agent := self._roster.agents.get(seat):
            agent.link.send(message)
