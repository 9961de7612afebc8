# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`seatrial test`: each check in turn on all ranks, once or until the time is up."""

import time
from collections.abc import Sequence
from dataclasses import replace

from seatrial.acceptance.deployment import Deployment
from seatrial.acceptance.orders import Seat
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.base.console import tell
from seatrial.base.errors import Failure, UsageError
from seatrial.protocol import Kind
from seatrial.results.result import FAIL, SKIP, WARN, Check, Result, severity
from seatrial.spec.fault import Fault
from seatrial.spec.floors import Floors

_START_UP_IN_PATIENCES = 5


class Soak:
    """Of a check's rounds, the first of the worst stands, with the least of each speed."""

    def __init__(self) -> None:
        self.checks: dict[str, Check] = {}
        self._first_speeds: dict[str, dict[str, float]] = {}
        self._slow_last_round: set[tuple[str, str]] = set()

    def keep(self, check: Check, margin: float = 1.0) -> None:
        earlier = self.checks.get(check.name)
        is_worse = earlier is None or severity(check.status) > severity(earlier.status)
        if is_worse and check.status != SKIP:
            tell(f"{check.status} {check.name}")
        known = earlier.speeds if earlier else {}
        least = known | {name: min(speed, known.get(name, speed)) for name, speed in check.speeds.items()}
        self.checks[check.name] = replace(earlier if earlier and not is_worse else check, speeds=least)
        first = self._first_speeds.setdefault(check.name, check.speeds)
        for name in check.speeds.keys() & first.keys():
            key, share = (check.name, name), check.speeds[name] / first[name]
            if share >= 1 - margin:
                self._slow_last_round.discard(key)
            elif key in self._slow_last_round:
                detail = f"{name} fell from {first[name]:.3g} in round 1 to {check.speeds[name]:.3g}, for two rounds"
                self.keep(Check(f"{check.name} over time", WARN, detail))
            else:
                self._slow_last_round.add(key)


class Suite:
    def __init__(self, deployment: Deployment, result: Result, contract: Floors, fault: Fault | None) -> None:
        self._deployment, self._result, self._contract, self._fault = deployment, result, contract, fault
        self._soak = Soak()
        self._rounds: dict[str, int] = {}
        self._begun = 0

    def run(self, duration: float) -> Failure | None:
        """Fills in the result. Returns the signal's failure, if one stopped it."""
        deployment, stop = self._deployment, None
        try:
            self._run_all(time.monotonic() + duration)
        except Failure as failure:
            if failure.kind is not Kind.INTERRUPTED:
                raise
            stop = failure
        for procedure in deployment.procedures:
            if procedure.name not in self._rounds:
                why = stop.message if stop else "no rank is left"
                self._soak.keep(Check(procedure.name, SKIP, f"not run: {why}"))
        # A check that launches a case hands the fault on, and there the steps are the case's.
        is_handed_on = any(each.stage is Stage.LAUNCHES for each in deployment.procedures)
        if self._fault and self._fault.step > self._begun and not (stop or is_handed_on):
            self._soak.keep(Check("inject", FAIL, f"{self._fault} was never planted: only {self._begun} checks ran"))
        self._result.checks = list(self._soak.checks.values())
        self._result.summary["rounds"] = max(self._rounds.values(), default=0)
        if stop:
            self._result.add_failure(stop)
        return stop

    def _run_all(self, end: float) -> None:
        deployment, trial = self._deployment, self._deployment.trial
        size = len(trial.seats)
        if self._fault and self._fault.rank >= size:
            raise UsageError(f"--inject names rank {self._fault.rank}, but the job has only ranks 0 to {size - 1}")
        trial.contract, trial.inject = self._contract, str(self._fault) if self._fault else None
        tell(f"running {', '.join(each.name for each in deployment.procedures)} on {size} ranks")
        deployment.muster(_START_UP_IN_PATIENCES * deployment.patience, self._result)
        self._keep(deployment.losses("launch") + deployment.idle_accelerators())
        deployment.crew.fault_for = self._fault_for
        waiting = [each for each in deployment.procedures if each.stage is not Stage.LAUNCHES]
        while waiting and trial.hosts:
            waiting = [each for each in waiting if trial.hosts and self._run_one(trial, each)]
            if time.monotonic() > end:
                break
            tell(f"round {max(self._rounds.values()) + 1}, with {end - time.monotonic():.0f} s left")
        deployment.crew.rest()
        for procedure in deployment.procedures:
            if procedure.stage is Stage.LAUNCHES and trial.hosts:
                self._run_one(trial, procedure)

    def _run_one(self, trial: Trial, procedure: Procedure) -> bool:
        """Whether it ran to its end."""
        self._begun += 1
        if procedure.name not in self._rounds:
            tell(f"{procedure.name} ...")
        try:
            checks, finished = procedure.run(trial), True
        except Failure as failure:
            if failure.kind in (Kind.USAGE, Kind.INTERRUPTED):
                raise
            checks, finished = [Check.from_failure(failure, procedure.name)], False
        self._rounds[procedure.name] = self._rounds.get(procedure.name, 0) + 1
        self._keep([*checks, *self._deployment.losses(f"hosts lost in {procedure.name}")])
        return finished

    def _keep(self, checks: Sequence[Check]) -> None:
        trial = self._deployment.trial
        for check in checks:
            self._soak.keep(check, trial.least_margin if trial.stations else 1.0)

    def _fault_for(self, seat: Seat) -> str | None:
        fault = self._fault
        if fault is None or self._begun < fault.step or (self._begun > fault.step and not fault.lasts):
            return None
        target = self._deployment.roster.seat_of(fault.rank)
        return fault.kind if seat == target or (fault.kind == "node" and seat.host == target.host) else None
