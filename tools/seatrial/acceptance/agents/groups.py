# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Runs a probe on groups of ranks, all groups at once, each under a time limit."""

import collections
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seatrial.acceptance.agents import messages
from seatrial.acceptance.agents.messages import Reply
from seatrial.acceptance.agents.pool import AgentPool
from seatrial.acceptance.judging.evidence import hosts_of
from seatrial.acceptance.measurements import Rank, Ranks, Request, raw
from seatrial.acceptance.plan import Plan
from seatrial.base.console import tell
from seatrial.base.errors import Failure
from seatrial.launch.blame import RankState, blame
from seatrial.protocol import Kind

_LAST_WORDS_SECONDS, _SECONDS_BETWEEN_REMARKS = 3.0, 60
_SECONDS_FOR_EACH_RANK = 0.02  # A large communicator takes longer to form.


@dataclass
class _Running:
    ranks: Ranks
    absent: set[Rank]
    """Those that have yet to join its process group."""
    join_by: float
    reports: dict[Rank, messages.Done] = field(default_factory=dict)
    failed_at: float = math.inf


class LiveCluster:
    def __init__(self, pool: AgentPool, plan: Plan, folder: Path, began: float) -> None:
        self.faults: dict[Rank, str] = {}
        """What `--inject` plants in the check in hand."""
        self.began = began
        self._pool, self._plan, self._folder = pool, plan, str(folder)
        self._group_of: dict[Rank, Ranks] = {}
        self._through_nics: set[Rank] = set()
        self._assignments = self._step = 0

    def now(self) -> float:
        return time.monotonic() - self.began

    def contact(self, rank: Rank) -> tuple[str, int]:
        agent = self._pool.agents.get(rank)
        return self._pool.addresses[rank.host], (agent.port if agent else None) or 0

    def await_ready(self, limit: float) -> None:
        self._pool.await_ready(limit)
        if self._step != self._pool.steps:
            self._step, self._group_of = self._pool.steps, {}

    def free_devices(self) -> None:
        for ranks in set(self._group_of.values()):
            self._dissolve(ranks)

    def rest(self, seconds: float) -> None:
        """With no process on any device. The agents stay, and so does their watch over the GPUs."""
        self.free_devices()
        end = self.now() + seconds
        while self.now() < end:
            collections.deque(self._pool.listen(), 0)
        self._pool.forget_strikes()

    def run(self, groups: Sequence[Ranks], request: Request[Any], block: int, limit: float) -> Iterator[Reply]:
        if not request.needs_free_devices():
            yield from self._run(groups, request, block, limit)
            return
        self.free_devices()
        yield from self._run(groups, request, block, limit)
        self.free_devices()  # Those workers are on the CPU, and can serve no other probe.

    def _run(self, groups: Sequence[Ranks], request: Request[Any], block: int, limit: float) -> Iterator[Reply]:
        self._assignments += 1
        for ranks in groups:
            is_alike = (ranks[0] in self._through_nics) == request.avoids_nvlink()
            if self._group_of.get(ranks[0]) != ranks or request.connects_anew() or not is_alike:
                for rank in ranks:
                    self._dissolve(self._group_of.get(rank, ()))
        waiting = [self._assign(ranks, request, block) for ranks in groups]
        running, began, remarks = {rank: group for group in waiting for rank in group.ranks}, self.now(), 0
        while waiting:
            if (elapsed := self.now() - began) > (remarks + 1) * _SECONDS_BETWEEN_REMARKS:
                remarks += 1
                tell(f"  {len(waiting)} of {len(groups)} are still at it, after {elapsed:.0f} s")
            for rank, message in self._pool.listen():
                if message.number == self._assignments and (group := running.get(rank)):
                    self._note(group, rank, message)
            is_over = elapsed > limit or self._pool.has_lost_step
            still_waiting = []
            for group in waiting:
                if is_over or self._has_ended(group):
                    yield self._reply(group, limit if elapsed > limit else None)
                else:
                    still_waiting.append(group)
            waiting = still_waiting

    def _assign(self, ranks: Ranks, request: Request[Any], block: int) -> _Running:
        number, plan, is_new = self._assignments, self._plan, ranks[0] not in self._group_of
        (address, port), encoded = self.contact(ranks[0]), raw(request)
        timeout = plan.patience + len(ranks) * _SECONDS_FOR_EACH_RANK
        (self._through_nics.add if request.avoids_nvlink() else self._through_nics.discard)(ranks[0])
        for index, rank in enumerate(ranks):
            group = messages.Group(
                number,
                index,
                len(ranks),
                rank.host,
                address,
                port,
                "cpu" if request.needs_free_devices() else plan.device,
                timeout,
                self._folder,
                request.avoids_nvlink(),
            )
            self._group_of[rank] = ranks
            new_group, fault = group if is_new else None, self.faults.get(rank)
            self._send(rank, messages.Assignment(number, request.probe, encoded, new_group, block, fault))
        # The ranks' own limit comes first, since they can tell who is missing.
        join_by = self.now() + timeout + 2 * _LAST_WORDS_SECONDS + len(ranks) / 100
        return _Running(ranks, set(ranks) if is_new and len(ranks) > 1 else set(), join_by)

    def _note(self, group: _Running, rank: Rank, message: messages.FromWorker) -> None:
        if isinstance(message, messages.Joined):
            group.absent.discard(rank)
            return
        group.reports.setdefault(rank, message)
        if message.exit_code:
            group.failed_at = min(group.failed_at, self.now())

    def _has_ended(self, group: _Running) -> bool:
        deadline = min(group.failed_at + _LAST_WORDS_SECONDS, group.join_by if group.absent else math.inf)
        return len(group.reports) == len(group.ranks) or self.now() > deadline or self._has_lost(group)

    def _has_lost(self, group: _Running) -> bool:
        return bool(self._pool.lost) and any(rank.host in self._pool.lost for rank in group.ranks)

    def _reply(self, group: _Running, overdue_after: float | None) -> Reply:
        ranks = group.ranks
        if len(group.reports) == len(ranks) and group.failed_at == math.inf:
            return Reply(ranks, [group.reports[rank].reading for rank in ranks])
        self._dissolve(ranks)
        if self._pool.has_lost_step or self._has_lost(group):
            return Reply(ranks, failure=Failure("a host or its step was lost", kind=Kind.LOST))
        if failure := _first_failure(group):
            is_overdue = False
        else:
            is_overdue, what = bool(overdue_after), "form its process group" if group.absent else "finish"
            seconds = overdue_after or self._plan.patience
            failure = Failure(f"it did not {what} within {seconds:.0f} s", kind=Kind.HANG)
        hosts = hosts_of(ranks)
        if group.absent and len(hosts) > 1 and not set(failure.hosts) & set(hosts) and failure.origin is None:
            # The first rank holds the store and the roll call, so no other rank can tell that it has frozen.
            silent = hosts_of(rank for rank in ranks if rank not in group.reports)
            failure.hosts = silent if 0 < len(silent) < len(hosts) else hosts[:1]
        return Reply(ranks, failure=failure, is_overdue=is_overdue)

    def _dissolve(self, ranks: Ranks) -> None:
        for rank in ranks:
            self._group_of.pop(rank, None)
            self._send(rank, messages.Abandon())

    def _send(self, rank: Rank, message: messages.ToAgent) -> None:
        if agent := self._pool.agents.get(rank):
            agent.link.send(message)


def _first_failure(group: _Running) -> Failure | None:
    states = [
        RankState(
            rank.local_rank if len(group.ranks) == 1 else number,
            rank.host,
            joined=True,
            exit_code=done.exit_code,
            failure=Failure.of(done.failure) if done.failure else None,
        )
        for number, rank in enumerate(group.ranks)
        if (done := group.reports.get(rank))
    ]
    if failure := blame(states, []):
        # All ranks report the first failure, and only some can add what NCCL said of it.
        told = (state.failure.message for state in states if state.failure)
        lead = failure.message.partition("\n")[0]
        failure.message = max((failure.message, *(each for each in told if each.startswith(lead))), key=len)
    return failure
