# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The one driver of `accept`, `test`, `doctor` and `--preflight`: survey, measure, record, and write the verdict."""

import contextlib
import math
import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from seatrial import __version__
from seatrial.acceptance import measurements as records
from seatrial.acceptance.agents.groups import LiveCluster
from seatrial.acceptance.agents.pool import AgentPool, agents_task
from seatrial.acceptance.checks import JUDGES, PROCEDURES
from seatrial.acceptance.checks.procedure import Phase
from seatrial.acceptance.hosts import arrival
from seatrial.acceptance.hosts.devices import AskTorch, Describe
from seatrial.acceptance.hosts.judge import unusable_hosts
from seatrial.acceptance.hosts.survey import Survey, unnamed_hosts
from seatrial.acceptance.judging.verdict import Verdict
from seatrial.acceptance.measurements import SURVEY, Expectations, Header, Record
from seatrial.acceptance.measurer import Measurer, OutOfTime
from seatrial.acceptance.plan import Plan, divide_budget
from seatrial.base.console import tell
from seatrial.base.errors import Failure
from seatrial.base.secrets import redact, redact_all
from seatrial.cluster.machine import NODE_NAME
from seatrial.launch.session import Session, Task
from seatrial.protocol import Kind
from seatrial.results.certificate import write_verdict
from seatrial.results.folder import fresh_verdict
from seatrial.results.result import FAIL, WARN, Result, timestamp

_OVERRUN, _OVERTIME = 1.03, 0.04  # Ending the agents and writing the certificate take the rest of a tenth.
_START_UP_IN_PATIENCES = 5


@dataclass(frozen=True)
class Conclusion:
    result: Result
    exit_code: int
    unwritten: Failure | None = None
    """Why its files are missing. The verdict stands all the same."""


class Driver:
    def __init__(self, session: Session, plan: Plan, expected: Expectations, config: dict[str, Any]) -> None:
        self._session, self._plan, self._began = session, plan, time.monotonic()
        versions, placement = {"seatrial": __version__, "python": platform.python_version()}, session.placement
        is_on_kubernetes = bool(session.system.env.get(NODE_NAME))
        cluster = unnamed_hosts(placement), placement.per_node, placement.rendezvous is not None
        self._header = Header(
            records.FORMAT, timestamp(), versions, redact_all(config), plan, expected, *cluster, is_on_kubernetes
        )
        self._verdict = Verdict(self._header, expected, JUDGES)
        self._recorder: records.Recorder | None = None
        self._probes = sorted({probe for name in plan.checks for probe in PROCEDURES[name].probes})

    def command_line(self) -> str:
        return str(self._session.line(self._agents_here()))

    def await_nodes(self, seconds: float | None) -> None:
        """The budget starts after it."""
        arrival.await_nodes(self._session, seconds)
        self._began, self._header = time.monotonic(), msgspec.structs.replace(self._header, started=timestamp())
        self._verdict = Verdict(self._header, self._header.expectations, JUDGES)

    def follow(self) -> int:
        """On a node that does not lead: lend it to node 0's launcher, whose verdict ends it."""
        if not self._plan.is_quick:
            self._survey().gather()
        step = self._session.start(self._agents_here())
        while not futures.wait([step], 0.1).done:
            if stop := self._session.signalled:
                raise stop
        failure = step.result().failure
        if failure and failure.kind is not Kind.EXIT:
            raise failure
        return step.result().exit_code

    def survey_only(self) -> Conclusion:
        """It starts no rank, and leaves no file."""

        def survey() -> None:
            self._record(records.Began(SURVEY, 0))
            self._survey().gather()
            self._record(records.Finished(self._elapsed))

        return self._conclude(survey)

    def lead(self, folder: Path) -> Conclusion:
        with (
            fresh_verdict(folder) as claim,
            records.Recorder(folder) as self._recorder,
            (folder / "ranks.log").open("a") as log,
        ):
            self._record(self._header)
            pool = AgentPool(self._session, self._probes, self._plan.patience, log, self._record)
            ending = (FAIL, 1)
            try:
                conclusion = self._conclude(lambda: self._measure(pool, folder))
                claim.free_reserve()
                try:
                    write_verdict(conclusion.result, folder)
                except Failure as failure:
                    conclusion = Conclusion(conclusion.result, conclusion.exit_code or 1, failure)
                ending = (conclusion.result.verdict, conclusion.exit_code)
            finally:
                pool.close(*ending)
        return conclusion

    @property
    def _elapsed(self) -> float:
        return round(time.monotonic() - self._began, 2)

    def _agents_here(self) -> Task:
        session = self._session
        return agents_task(session, session.placement.hosts, self._probes, self._plan.patience, 0, "", sys.stderr)

    def _survey(self) -> Survey:
        # Where there are agents, they ask torch, which saves each host an import.
        return Survey(self._session, self._plan.patience, self._record, self._began, with_torch=not self._plan.checks)

    def _record(self, record: Record) -> None:
        self._verdict.add(record)
        if self._recorder and not self._recorder.failure:
            self._recorder.write(record)
            if failure := self._recorder.failure:
                self._verdict.add(records.Unrecorded(redact(failure.message)))

    def _conclude(self, measure: Callable[[], None]) -> Conclusion:
        is_out_of_time, stop = False, None
        try:
            measure()
        except OutOfTime:
            is_out_of_time = True
        except Failure as failure:
            if failure.kind is not Kind.INTERRUPTED:
                raise
            stop = failure
        self._record(records.Ended(self._elapsed, is_out_of_time, stop.event() if stop else None))
        result = self._verdict.result()
        return Conclusion(result, stop.exit_code if stop else result.exit_code)

    def _measure(self, pool: AgentPool, folder: Path) -> None:
        plan, cluster = self._plan, LiveCluster(pool, self._plan, folder, self._began)
        measurer = Measurer(cluster, self._verdict, self._record, folder, self._session)
        measurer.end = _OVERRUN * plan.budget if plan.budget else math.inf
        with _step(measurer, SURVEY):
            if not plan.is_quick:
                silent = self._survey().gather()
                pool.names = list(measurer.evidence.all_hosts)
                for host in silent:
                    pool.lose(host, "did not answer the survey")
            cluster.await_ready(plan.budget / 2 if plan.budget else _START_UP_IN_PATIENCES * plan.patience)
            measurer.alone(Describe(), plan.patience)
            for host, why in unusable_hosts(measurer.evidence).items():
                pool.lose(host, why)
            if not plan.is_quick:
                measurer.on_each_host(AskTorch(), 10)

        def prepare(phase: Phase, count: int) -> None:
            cluster.faults = _planted(measurer, count)
            if phase is Phase.LAUNCHES:
                cluster.free_devices()

        run_checks(measurer, prepare)


def run_checks(measurer: Measurer, prepare: Callable[[Phase, int], None] = lambda _phase, _count: None) -> None:
    """The parts come first. An acceptance then runs the whole without the guilty, to show that the others pass."""
    plan, evidence, verdict, count = measurer.plan, measurer.evidence, measurer.verdict, 0
    procedures = [PROCEDURES[name] for name in plan.checks]
    if plan.budget and evidence.hosts:
        now = measurer.cluster.now()
        measurer.durations = divide_budget(measurer.fleet, plan.budget - now, now)
        measurer.record(records.Planned(measurer.durations))
        procedures.sort(key=lambda each: each.phase.value)

    def run_each(*, launches: bool, is_quiet: bool = False) -> None:
        nonlocal count
        for procedure in (each for each in procedures if (each.phase is Phase.LAUNCHES) == launches):
            # Among the parts, a guilty host is still measured, since one fault may hide another.
            without = [host for host, failed in verdict.guilty.items() if procedure.leaves_out(failed, plan)]
            if set(evidence.hosts) - set(without):
                count += 1
                prepare(procedure.phase, count)
                with _step(measurer, procedure.name, without, is_quiet=is_quiet):
                    procedure.measure(measurer)

    try:
        run_each(launches=False)
    except OutOfTime:
        _ask_health_in_overtime(measurer)
        raise
    for number in range(2, sys.maxsize):
        if (left := plan.duration - measurer.cluster.now()) <= 0 or not (count and evidence.hosts):
            break
        tell(f"round {number}, with {left:.0f} s left")
        run_each(launches=False, is_quiet=True)
    run_each(launches=True)


def _ask_health_in_overtime(measurer: Measurer) -> None:
    """A GPU's fault may be why the budget ended."""
    measurer.end += _OVERTIME * (measurer.plan.budget or 0)
    for procedure in (PROCEDURES[name] for name in measurer.plan.checks):
        if procedure.phase is Phase.AFTERWARDS and not measurer.evidence.on_cpu:
            with _step(measurer, procedure.name):
                procedure.measure(measurer)


@contextlib.contextmanager
def _step(measurer: Measurer, name: str, without: Sequence[str] = (), *, is_quiet: bool = False) -> Iterator[None]:
    now, budget, rows = measurer.cluster.now(), measurer.plan.budget, measurer.verdict.rows.checks
    if not is_quiet:
        tell(f"[{now:3.0f} of {budget:.0f} s] {name} ..." if budget else f"{name} ...")
    before = {row.name: row.status for row in rows.values()}
    measurer.round = 0
    measurer.failures.clear()
    measurer.record(records.Began(name, round(now, 2), list(without)))
    yield
    measurer.record(records.Finished(round(measurer.cluster.now(), 2)))
    for row in rows.values():
        if row.status in (WARN, FAIL) and row.status != before.get(row.name):
            tell(f"{row.status} {row.name}" + (f": {','.join(row.hosts[:8])}" if row.hosts else ""))


def _planted(measurer: Measurer, count: int) -> dict[records.Rank, str]:
    """What `--inject` plants in the check of that number."""
    fault, evidence = measurer.plan.fault, measurer.evidence
    if fault is None or count < fault.step or (count > fault.step and not fault.lasts):
        return {}
    target = evidence.ranks_of(evidence.all_hosts)[fault.rank]
    return dict.fromkeys(evidence.ranks_of([target.host]) if fault.kind == "node" else [target], fault.kind)
