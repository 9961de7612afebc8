# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The one place where findings become the verdict, the guilty hosts, the good ones and what was covered."""

import collections
import datetime
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import msgspec

from seatrial.acceptance import measurements as records
from seatrial.acceptance.hosts.devices import Describe
from seatrial.acceptance.hosts.inventory import inventory_of
from seatrial.acceptance.hosts.judge import describe_cluster, judge_survey, unloaded_devices
from seatrial.acceptance.judging.blame import happened_once
from seatrial.acceptance.judging.coverage import cover
from seatrial.acceptance.judging.evidence import Evidence, Judgement
from seatrial.acceptance.judging.soak import Soak
from seatrial.acceptance.measurements import SURVEY, Expectations, Header, Record
from seatrial.base.console import some
from seatrial.base.errors import Failure
from seatrial.results.baseline import compare_speeds
from seatrial.results.changes import changes_since
from seatrial.results.findings import Component, Finding, judged
from seatrial.results.result import FAIL, PASS, SKIP, WARN, Check, Result, result_from, timestamp

JudgeCheck = Callable[[Evidence], list[Judgement]]


class Verdict:
    """Takes a run's records in order, from the driver or from a file. It keeps only those of the check in hand."""

    def __init__(self, header: Header, expected: Expectations, judges: Mapping[str, JudgeCheck]) -> None:
        self.evidence = Evidence(header, expected.floors, list(header.hosts))
        self.guilty: dict[str, str] = {}
        """The first check that each host has failed."""
        self.rows = Soak()
        self._header, self._expected, self._judges = header, expected, {SURVEY: judge_survey, **judges}
        self._check: str | None = None
        self._begun: collections.Counter[str] = collections.Counter()
        self._finished: collections.Counter[str] = collections.Counter()
        self._not_good: set[str] = set()
        self._lost_in: dict[str, str] = {}
        self._events: list[Finding] = []
        self._summary: dict[str, object] = {}
        self._described = Result("")
        self._ended: records.Ended | None = None
        self._seconds = 0.0

    def add(self, record: Record) -> None:
        evidence, self._seconds = self.evidence, getattr(record, "time", self._seconds)
        match record:
            case records.Measured():
                evidence.measured.append(record)
            case records.Named(hosts):
                evidence.all_hosts = hosts
            case records.Planned(durations):
                self._summary["plan"] = msgspec.to_builtins(durations)
            case records.Began(check, _, without):
                if self._check:
                    self._close_check(is_cut_short=True)
                self._check, evidence.left_out = check, set(without)
                self._begun[check] += 1
            case records.Finished():
                self._finished[str(self._check)] += 1
                self._close_check()
            case records.Lost(host):
                evidence.lost[host] = record
                self._lost_in[host] = "lost hosts" if self._finished[SURVEY] else "launch"
            case records.Restarted(why):
                evidence.restarts += bool(self._finished[SURVEY])
                self._events += [Finding(Component.FLEET, "the ranks", why, "them to run on", "")] if why else []
            case records.Unrecorded(why):
                self.rows.keep(Check("measurements", WARN, f"{why} This run cannot be judged again in full."))
            case records.Ended():
                self._ended = record

    def judgements(self) -> list[Judgement]:
        """Of the check in hand, on what it has measured so far."""
        assert self._check is not None
        return self._judges[self._check](self.evidence)

    def result(self) -> Result:
        """Call once, after the last record."""
        header, plan, expected = self._header, self._header.plan, self._expected
        if self._check:
            self._close_check(is_cut_short=True)
        self._keep(self._losses(), None)
        self._keep(self._not_run(), None)
        started = datetime.datetime.strptime(header.started, "%Y-%m-%dT%H:%M:%S%z").timestamp()
        result = Result(
            "accept" if plan.command == "preflight" else plan.command,
            list(self.rows.checks.values()),
            header.config | {"floors": expected.floors.stated(), "strict": expected.strict},
            header.versions | self._described.versions,
            self._described.topology,
            self._summary | {"seconds": round(self._seconds, 1)},
            started=header.started,
            ended=timestamp(started + self._seconds),
            is_redacted=True,
        )
        if header.is_on_kubernetes:
            result.topology["kubernetes_nodes"] = True
        if self._ended and self._ended.stop:
            result.add_failure(Failure.of(self._ended.stop))
        if self._is_complete:
            result.checks += self._what_was_asked(result.checks)
        if expected.baseline:
            baseline = result_from(expected.baseline)
            result.checks += compare_speeds(result, baseline, expected.margin, is_complete=self._is_complete)
            result.summary["changes"] = changes_since(baseline, result)
        self._name_good_hosts(result)
        if expected.strict and self._is_complete:
            result.make_strict()
        return result

    @property
    def _is_complete(self) -> bool:
        return self._ended is not None and not (self._ended.is_out_of_time or self._ended.stop)

    def _close_check(self, *, is_cut_short: bool = False) -> None:
        evidence = self.evidence
        if self._check == SURVEY:
            evidence.devices = evidence.readings(Describe)
            self._described = describe_cluster(evidence)
            self._summary["inventory"] = inventory_of(evidence)
        self._keep(self.judgements(), self._check, is_cut_short=is_cut_short)
        self._check, evidence.measured, evidence.decoded, evidence.left_out = None, [], {}, set()

    def _keep(self, judgements: Iterable[Judgement], source: str | None, *, is_cut_short: bool = False) -> None:
        origin = {"survey": True} if source == SURVEY else {"procedure": source} if source else {}
        for judgement in judgements:
            check = judgement.check
            for host in check.hosts if check.status == FAIL else ():
                self.guilty.setdefault(host, check.name)
            for covered in cover(self.evidence, judgement, self.guilty):
                if not (is_cut_short and covered.check.is_required):  # The row of the run's end says it.
                    row = replace(covered.check, data=covered.check.data | origin)
                    self.rows.keep(row, self.evidence.least_margin)
                    self._not_good |= covered.not_good

    def _losses(self) -> list[Judgement]:
        evidence, judgements = self.evidence, []
        silent = self.rows.checks["hosts"].hosts if "hosts" in self.rows.checks else []
        lost = [each for each in evidence.lost.values() if each.host not in silent]
        action = "See ranks.log, and run `seatrial doctor` on it."
        for name in dict.fromkeys(self._lost_in[each.host] for each in lost):
            findings = [
                Finding(Component.HOST, each.host, f"it {each.why}", "it to take part", action, [each.host])
                for each in lost
                if each.is_confirmed and self._lost_in[each.host] == name
            ]
            if len(findings) == len(evidence.all_hosts) > 1:
                advice, hosts = "All fail, so check the install, and that they reach the launcher.", evidence.all_hosts
                findings = [Finding(Component.FLEET, some(hosts), findings[0].measured, "them to take part", advice)]
            judgements += [Judgement(judged(name, findings, ""), evidence.ranks)] if findings else []
        if late := [each for each in lost if not each.is_confirmed]:
            detail = f"{some(each.host for each in late)} {late[0].why}. Try again, with more time."
            judgements.append(Judgement(Check.missing("start", detail)))
        return judgements + happened_once("launch", self._events)

    def _not_run(self) -> list[Judgement]:
        ended = self._ended
        if ended is None:
            name, why = "end", "the run was killed, or is still going"
        elif ended.is_out_of_time:
            name, why = "budget", "the budget ended"
        else:
            name, why = "", ended.stop.message if ended.stop else "no host was left"
        unfinished = [check for check in (SURVEY, *self._header.plan.checks) if not self._finished[check]]
        rows = [Check(check, SKIP, f"not run: {why}") for check in unfinished if not self._begun[check]]
        if name:
            detail = f"{why}, with {some(unfinished, 20) or 'nothing'} still to do. That says nothing against any host."
            rows.append(Check.missing(name, detail + (" Raise --budget." if ended else "")))
        return [Judgement(row) for row in rows]

    def _what_was_asked(self, rows: list[Check]) -> list[Check]:
        """What a user asks to have judged is judged, or fails."""
        plan, stated, lapses = self._header.plan, self._expected.floors.stated(), []
        if unused := sorted(stated.keys() - {key for row in rows for key in row.data.get("floors", ())}):
            flag = "--min-busbw" if plan.is_quick else "--expect"
            lapses.append(Check(flag, FAIL, f"nothing was measured for {', '.join(unused)}"))
        elif stated and not plan.is_quick:
            lapses.append(Check("--expect", PASS, "each of its floors was applied"))
        asked = [row for row in rows if "procedure" in row.data]
        if asked and all(row.status == SKIP and not row.speeds and not row.is_required for row in asked):
            why = "; ".join(f"{row.name}: {row.detail}" for row in asked)
            lapses.append(Check("--only", FAIL, f"none of its checks could be judged ({why}). Name others."))
        # `recovery` hands the fault on to a case, and there the steps are the case's.
        count = self._begun.total() - self._begun[SURVEY]
        if plan.fault and plan.fault.step > count and "recovery" not in plan.checks:
            lapses.append(Check("inject", FAIL, f"{plan.fault} was never planted: only {count} checks ran"))
        return lapses

    def _name_good_hosts(self, result: Result) -> None:
        """A host is good if the run finished, and it passed every check that any host could be judged on."""
        plan, partial = self._header.plan, []
        if plan.omitted:
            partial.append(f"only {some(plan.checks, 20)} ran, and not {some(plan.omitted, 20)}")
        # A preflight is about the devices that its job will use.
        unloaded = unloaded_devices(self.evidence) if plan.command != "preflight" else {}
        if unloaded:
            partial.append(f"no rank loaded {some(f'{count} GPUs of {host}' for host, count in unloaded.items())}")
        has_judged = self._is_complete and all(check.name != "--only" for check in result.checks)
        not_good = {*self._not_good, *self.guilty, *self.evidence.lost, *unloaded}
        good = [host for host in self.evidence.all_hosts if has_judged and host not in not_good]
        has_nameless = any(check.status == FAIL and not check.hosts for check in result.checks)
        result.summary |= {"good_hosts": good, "good_hosts_pass": bool(good) and not has_nameless, "partial": partial}
        if plan.is_quick:
            result.summary["rounds"] = max((self._finished[check] for check in plan.checks), default=0)
