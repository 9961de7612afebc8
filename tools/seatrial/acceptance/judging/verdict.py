# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The one place where findings become the verdict, the guilty hosts, the good ones and what was covered."""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import msgspec

from seatrial.acceptance import measurements as records
from seatrial.acceptance.hosts.devices import Describe
from seatrial.acceptance.hosts.inventory import inventory_of
from seatrial.acceptance.hosts.judge import describe_cluster, judge_survey, unloaded_devices
from seatrial.acceptance.hosts.survey import facts_of
from seatrial.acceptance.judging.blame import happened_once
from seatrial.acceptance.judging.coverage import cover
from seatrial.acceptance.judging.evidence import Evidence, Judgement
from seatrial.acceptance.judging.method import method_of
from seatrial.acceptance.judging.repeat_line import repeat_line
from seatrial.acceptance.judging.soak import Soak
from seatrial.acceptance.judging.vendor import serials_of, vendor_test
from seatrial.acceptance.judging.waivers import waive
from seatrial.acceptance.measurements import Header, Record
from seatrial.base.console import some
from seatrial.base.errors import Failure
from seatrial.protocol import Failed
from seatrial.results.findings import Component, Finding, excused_of, findings_of, judged, with_findings
from seatrial.results.result import FAIL, PASS, SKIP, WARN, Check, Result, day_of, timestamp
from seatrial.spec.terms import SURVEY

JudgeCheck = Callable[[Evidence], list[Judgement]]
_HOSTS_IN_A_REPEAT = 3
_OF_THE_SURVEY = "Each host tells of its software, its devices, its ports and their health, and the ranks start."


class Judgeable(Protocol):
    @property
    def summary(self) -> str: ...

    @property
    def judge(self) -> JudgeCheck: ...


class Verdict:
    """Takes a run's records in order, from the driver or from a file. It keeps only those of the check in hand."""

    def __init__(self, header: Header, checks: Mapping[str, Judgeable]) -> None:
        contract = header.expectations.contract
        self.evidence = Evidence(
            header, contract.for_some_hosts() if header.expectations.amends else contract, list(header.hosts)
        )
        self.guilty: dict[str, str] = {}
        """The first check that each host has failed."""
        self.rows = Soak()
        self._header, self._checks = header, checks
        self._check: str | None = None
        self._begun: collections.Counter[str] = collections.Counter()
        self._finished: collections.Counter[str] = collections.Counter()
        self._not_good: set[str] = set()
        self._lost_in: dict[str, str] = {}
        self._events: list[Finding] = []
        self._summary: dict[str, object] = {}
        self._described = Result("")
        self._ended: records.Ended | None = None
        self._method: dict[str, dict[str, Any]] = {}
        self._seconds = self._check_began = 0.0

    def add(self, record: Record) -> None:
        evidence, self._seconds = self.evidence, getattr(record, "time", self._seconds)
        match record:
            case records.Measured():
                evidence.measured.append(record)
            case records.Named(hosts):
                evidence.all_hosts = hosts
            case records.Planned(durations):
                self._summary["plan"] = msgspec.to_builtins(durations)
            case records.Began(check, time, without):
                if self._check:
                    self._close_check(is_cut_short=True)
                self._check, self._check_began, evidence.left_out = check, time, set(without)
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
        return (judge_survey if self._check == SURVEY else self._checks[self._check].judge)(self.evidence)

    def result(self) -> Result:
        """Call once, after the last record."""
        header, plan = self._header, self._header.plan
        if self._check:
            self._close_check(is_cut_short=True)
        self._keep(self._losses(), None)
        self._keep(self._not_run(), None)
        result = Result(
            "accept" if plan.command == "preflight" else plan.command,
            list(self.rows.checks.values()),
            dict(header.config),
            header.versions | self._described.versions,
            self._described.topology,
            self._summary | {"seconds": round(self._seconds, 1), "method": self._method},
            started=header.started,
            ended=timestamp(header.moment(self._seconds)),
            is_redacted=True,
        )
        if header.is_on_kubernetes:
            result.topology["kubernetes_nodes"] = True
        if self.stop:
            result.add_failure(Failure.of(self.stop))
        if self.is_complete:
            result.checks += self._what_was_asked(result.checks)
        self._name_good_hosts(result)
        if plan.command != "doctor":
            result.checks = [self._with_next_steps(row, result.summary["good_hosts"]) for row in result.checks]
        return result

    @property
    def is_complete(self) -> bool:
        return self._ended is not None and not (self._ended.is_out_of_time or self._ended.stop)

    @property
    def stop(self) -> Failed | None:
        return self._ended.stop if self._ended else None

    def _close_check(self, *, is_cut_short: bool = False) -> None:
        evidence = self.evidence
        if self._check == SURVEY:
            evidence.devices, evidence.facts = evidence.readings(Describe), facts_of(evidence)
            self._described = describe_cluster(evidence)
            self._summary["inventory"] = inventory_of(evidence)
        about = _OF_THE_SURVEY if self._check == SURVEY else self._checks[str(self._check)].summary
        self._method[str(self._check)] = method_of(about, evidence.measured, self._seconds - self._check_began)
        self._keep(self.judgements(), self._check, is_cut_short=is_cut_short)
        self._check, evidence.measured, evidence.decoded, evidence.left_out = None, [], {}, set()

    def _keep(self, judgements: Iterable[Judgement], source: str | None, *, is_cut_short: bool = False) -> None:
        origin = {"survey": True} if source == SURVEY else {"procedure": source} if source else {}
        today, stated = day_of(self._header.moment(self._seconds)), self.evidence.contract.stated()
        for judgement in (waive(self.evidence, each, today) for each in judgements):
            check = judgement.check
            applied = {"floors": {key: stated[key] for key in check.data["terms"]}} if "terms" in check.data else {}
            for host in check.hosts if check.status == FAIL else ():
                self.guilty.setdefault(host, check.name)
            for covered in cover(self.evidence, judgement, self.guilty):
                if not (is_cut_short and covered.check.is_required):  # The row of the run's end says it.
                    row = replace(covered.check, data=covered.check.data | origin | applied)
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
        plan, contract, lapses = self._header.plan, self.evidence.contract, []
        stated, ran = contract.stated(), [row.data.get("site_check") for row in rows]
        unused = sorted(stated.keys() - {key for row in rows for key in row.data.get("terms", ())})
        own_checks = (each.redacted() for each in contract.site_checks)
        unused += [f"the check {each.name}" for each in own_checks if msgspec.to_builtins(each) not in ran]
        if unused:
            flag = "--min-busbw" if plan.is_quick else "--expect"
            lapses.append(Check(flag, FAIL, f"nothing was measured for {', '.join(unused)}"))
        elif stated and not plan.is_quick:
            lapses.append(Check("--expect", PASS, "each of its lines was measured"))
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
        has_judged = self.is_complete and all(check.name != "--only" for check in result.checks)
        if plan.command == "accept" and "links" in plan.checks and len(self.evidence.all_hosts) == 1:
            partial.append("one host alone has nobody to measure its network with, so it is not listed as good")
            has_judged = False
        not_good = {*self._not_good, *self.guilty, *self.evidence.lost, *unloaded}
        good = [host for host in self.evidence.all_hosts if has_judged and host not in not_good]
        result.summary |= {"good_hosts": good, "partial": partial}
        if plan.is_quick:
            result.summary["rounds"] = max((self._finished[check] for check in plan.checks), default=0)

    def _with_next_steps(self, row: Check, good_hosts: list[str]) -> Check:
        evidence = self.evidence

        def completed(finding: Finding) -> Finding:
            hosts = list(dict.fromkeys([*finding.hosts, *finding.involved]))
            if hosts:  # With good ones beside them, to compare with.
                sound = good_hosts or (host for host in evidence.hosts if host not in self.guilty)
                partners = (host for host in sound if host not in hosts)
                hosts += itertools.islice(partners, max(0, _HOSTS_IN_A_REPEAT - len(hosts)))
            return msgspec.structs.replace(
                finding,
                serials=serials_of(evidence, finding),
                repeat=repeat_line(evidence, row, hosts),
                vendor_test=vendor_test(evidence, row, finding, hosts),
            )

        findings, excused = findings_of(row), excused_of(row)
        if not (findings or excused):
            return row
        return replace(row, data=with_findings(row, [*map(completed, findings)], [*map(completed, excused)]).data)
