# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The course of an acceptance: the parts first, and then the whole without those that are to blame."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from seatrial.acceptance.trial import OutOfTime, Procedure, Stage, Trial
from seatrial.base.console import some
from seatrial.base.errors import Failure
from seatrial.protocol import Kind
from seatrial.results.findings import Component, Finding, findings_of, judged
from seatrial.results.result import FAIL, SKIP, Check


def run_stages(
    trial: Trial, procedures: Sequence[Procedure], blamed: set[str], begin: Callable[[str], None]
) -> Iterator[Check]:
    """`blamed` has the hosts that failed the survey. They are still measured, since one fault may hide another."""
    waiting = sorted(procedures, key=lambda each: each.stage.value)
    while waiting:
        procedure = waiting[0]
        if procedure.stage is Stage.WHOLE:
            trial.left_out |= blamed
        if not (trial.crew.hosts if procedure.stage is Stage.AFTERWARDS else trial.hosts):
            yield Check(waiting.pop(0).name, SKIP, "no host is left to run it on")
            continue
        begin(procedure.name)
        try:
            checks = _run_whole(trial, procedure) if procedure.stage is Stage.WHOLE else procedure.run(trial)
        except OutOfTime:
            # Never a pass: the fault may be in what did not run.
            names = some((each.name for each in waiting), 20)
            action = "Raise --budget. If it was ample, something that no check has named is slow."
            finding = Finding(Component.FLEET, "the budget", f"it ended before {names}", "all checks to run", action)
            yield judged("budget", [finding], "")
            yield from (Check(each.name, SKIP, "the budget ended first") for each in waiting)
            return
        blamed |= {host for check in checks if check.status == FAIL for host in check.hosts}
        yield from (replace(check, data=check.data | {"procedure": procedure.name}) for check in checks)
        waiting.pop(0)


def _run_whole(trial: Trial, procedure: Procedure) -> list[Check]:
    """A fault in a group shows on many ranks, so its suspects are guilty only if the others then pass."""
    checks = _attempt(trial, procedure)
    suspects = {host for check in checks if check.status == FAIL for host in check.hosts}
    if not suspects or suspects >= set(trial.hosts):
        return checks if len(trial.hosts) == 1 or not suspects else [_unnamed(check) for check in checks]
    trial.left_out |= suspects
    if any(check.status == FAIL for check in _attempt(trial, procedure)):
        trial.left_out -= suspects
        return [_unnamed(check) for check in checks]
    return checks


def _attempt(trial: Trial, procedure: Procedure) -> list[Check]:
    while trial.hosts:
        try:
            return procedure.run(trial)
        except Failure as failure:
            if failure.kind in (Kind.USAGE, Kind.INTERRUPTED):
                raise
            if failure.kind is not Kind.LOST:  # That host has a finding of its own, and the others go on.
                # An error names whoever met it first. Only a run of several other hosts can show that it is theirs.
                is_provable = len(trial.hosts) > 2
                hosts = failure.hosts if is_provable or failure.kind is not Kind.PEER else []
                hosts = hosts or ([failure.origin] if is_provable and failure.origin else [])
                part, subject = (Component.HOST, some(hosts)) if hosts else (Component.FLEET, "the job")
                cause = failure.message.partition("\n")[0].rstrip(".")
                finding = Finding(part, subject, cause, "it to finish", "See ranks.log.", hosts)
                return [judged(procedure.name, [finding], "")]
    return [Check(procedure.name, SKIP, "no host is left to run it on")]


def _unnamed(check: Check) -> Check:
    if check.status != FAIL:
        return check
    action = "It is not theirs alone, so suspect the software or the fabric."
    findings = [
        Finding(Component.FLEET, f"first seen on {each.subject}", each.measured, each.expected, action, [], each.hosts)
        for each in findings_of(check)
    ]
    return replace(judged(check.name, findings, ""), speeds=check.speeds)
