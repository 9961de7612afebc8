# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The verdict of a burn-in, from what each cycle found. A fault of any cycle stands. Pure."""

import collections
import math
import re
from dataclasses import replace
from typing import Any

import msgspec

from seatrial.acceptance.measurements import Cycle, Ended, Header, Resumed
from seatrial.base.console import some
from seatrial.base.errors import Failure
from seatrial.results.findings import Finding, excused_of, findings_of, judged, with_findings
from seatrial.results.result import FAIL, PASS, SKIP, WARN, Check, Result
from seatrial.spec.terms import TERMS

_KEPT_DATA = ("procedure", "survey", "required", "folder", "site_check")
_BY_CHANCE = 0.01
_HOSTS_IN_AN_EVENT = 8


class Tally:
    """Takes the records of a burn-in's own file in order. It keeps each fault once, however often it comes."""

    def __init__(self, header: Header) -> None:
        self.header, self.number, self.seconds = header, 0, 0.0
        self.ended: Ended | None = None
        self.hashes: dict[int, str] = {}
        self.last_complete = 0
        self.with_new_faults: list[int] = []
        self._all_hosts: dict[str, None] = {}
        self._hosts: list[str] = []
        self._lost: set[str] = set()
        self._alarms: dict[tuple[str, str], Check] = {}
        self._seen: set[tuple[object, ...]] = set()
        self._counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self._suspected: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self._worst: dict[str, dict[str, dict[str, Any]]] = {}
        self._cycles: list[dict[str, Any]] = []
        self._timeline: list[dict[str, Any]] = []
        self._lapses: list[Check] = []
        self._last_moment = header.started

    def digest(self, result: Result, lost: list[str], sha256: str, *, time: float, is_complete: bool) -> Cycle:
        """The record of the next cycle."""
        hosts, is_cut_short = result.topology.get("hosts", []), result.interrupted or _was_killed(result)
        rows = (self._news_of(row) for row in result.checks if _is_alarm(row) or "excused" in row.data)
        good, stated = set(result.summary["good_hosts"]), self.header.expectations.contract.stated()
        return Cycle(
            self.number + 1,
            round(time, 1),
            str(result.ended),
            sha256,
            is_complete and result.verdict != "INCOMPLETE",
            is_cut_short,
            hosts if hosts != self._hosts else [],
            [host for host in hosts if host not in good] if is_complete else [],
            [host for host in lost if host not in self._lost],
            [row for row in rows if row and not (is_cut_short and (row.is_required or row.name == "interrupted"))],
            {row.name: row.data["suspects"] for row in result.checks if row.status == WARN and "suspects" in row.data},
            {row.name: _worst_hosts(row.data["terms"], stated) for row in result.checks if row.data.get("terms")},
            {name: float(f"{speed:.4g}") for row in result.checks for name, speed in row.speeds.items()},
        )

    def add(self, record: Cycle | Resumed | Ended) -> None:
        self.ended = record if isinstance(record, Ended) else None
        if isinstance(record, Resumed):
            self._lost.clear()  # The scheduler may have brought them back.
            self._note(record.started, "", f"it goes on, in job {record.occasion.get('job') or 'none'}")
        elif isinstance(record, Cycle):
            self._add_cycle(record)

    def result(self, latest: Result | None) -> Result:
        """`latest` is the result of the last complete cycle. The figures and the inventory are its own."""
        result, header = latest or Result("accept", is_redacted=True), self.header
        alarms = [*self._merged_alarms(), *self._recurring(), *self._of_the_whole()]
        named = {row.name for row in alarms}
        passing = {row.name: row for row in result.checks}
        checks = [row for row in result.checks if not _is_alarm(row) and row.name not in named]
        checks += [_with_figures(row, passing.get(row.name)) for row in alarms]
        result = replace(result, checks=[*map(self._with_worst, checks)], config=dict(header.config), interrupted=False)
        result.started, result.ended, result.versions = (
            header.started,
            self._last_moment,
            header.versions | result.versions,
        )
        result.topology = result.topology | {"hosts": list(self._all_hosts) or header.hosts}
        if self.ended and self.ended.stop:
            result.add_failure(Failure.of(self.ended.stop))
        counts = {host: {what: each[host] for what, each in self._counts.items()} for host in self._all_hosts}
        result.summary = (
            {"partial": []}
            | result.summary
            | {
                "seconds": self.seconds,
                "good_hosts": self._good_hosts(set(result.guilty())),
                "burn_in": {"cycles": self._cycles, "timeline": self._timeline, "hosts": counts},
            }
        )
        return result

    @property
    def is_complete(self) -> bool:
        return self.ended is not None and not self.ended.stop

    def _news_of(self, row: Check) -> Check | None:
        """A lost host fails every later cycle, and the survey is copied into each. Neither is a new event."""
        findings, excused = (
            [each for each in found if _key(row, each) not in self._seen]
            for found in (findings_of(row), excused_of(row))
        )
        hosts = [host for host in row.hosts if host not in self._lost]
        is_of_a_check = "procedure" in row.data
        if (row.hosts and not hosts) or not (findings or excused or row.is_required or is_of_a_check):
            return None
        data = {key: row.data[key] for key in _KEPT_DATA if key in row.data}
        data |= msgspec.to_builtins({"findings": findings, "excused": excused})
        return Check(row.name, row.status, row.detail[:300], hosts, data=data)

    def _add_cycle(self, cycle: Cycle) -> None:
        self.number, self.seconds, self._last_moment = cycle.number, cycle.time, cycle.ended
        self.hashes[cycle.number] = cycle.sha256
        if gone := [host for host in self._hosts if cycle.hosts and host not in cycle.hosts]:
            self._note(cycle.ended, WARN, "the new job lacks these hosts", gone)
        self._hosts = cycle.hosts or self._hosts
        self._all_hosts |= dict.fromkeys(self._hosts)
        self._lost.update(cycle.lost)
        for row in cycle.alarms:
            self._add_alarm(cycle, row)
        failed = {host for row in cycle.alarms if row.status == FAIL for host in row.hosts}
        warned = {host for row in cycle.alarms if row.status == WARN for host in row.hosts}
        self._counts["failed"].update(failed)
        self._counts["warned"].update(warned.union(*cycle.suspects.values()))
        self._counts["passed"].update(set(self._hosts).difference(cycle.not_good) if cycle.is_complete else ())
        for name, hosts in cycle.suspects.items():
            self._suspected[name].update(hosts)
        stated = self.header.expectations.contract.stated()
        for name, terms in cycle.worst.items():
            self._worst[name] = _worse_of(self._worst.get(name, {}), terms, stated)
        statuses = {row.status for row in cycle.alarms}
        status = FAIL if FAIL in statuses else SKIP if not cycle.is_complete else WARN if WARN in statuses else PASS
        about = {"number": cycle.number, "ended": cycle.ended, "status": status, "speeds": cycle.speeds}
        self._cycles.append(about | {"is_complete": cycle.is_complete, "is_cut_short": cycle.is_cut_short})
        if cycle.is_complete:
            self.last_complete = cycle.number
        elif cycle.is_cut_short:
            self._note(cycle.ended, "", "the job was stopped")

    def _add_alarm(self, cycle: Cycle, row: Check) -> None:
        if row.status != PASS:
            self._note(cycle.ended, row.status, row.name, row.hosts or cycle.suspects.get(row.name, []), row.detail)
        if row.is_required:
            self._lapses = [row]
            return
        findings, excused = findings_of(row), excused_of(row)
        self._seen.update(_key(row, each) for each in (*findings, *excused))
        if row.status == FAIL and findings and cycle.number not in self.with_new_faults:
            self.with_new_faults.append(cycle.number)
        status = WARN if row.status == WARN else FAIL  # Waived findings go with the failures.
        earlier = self._alarms.get((row.name, status), replace(row, status=PASS, data={}))
        findings = [msgspec.structs.replace(each, cycle=cycle.number) for each in findings]
        merged = replace(row, status=status)
        self._alarms[row.name, status] = with_findings(
            merged, [*findings_of(earlier), *findings], [*excused_of(earlier), *excused]
        )

    def _note(self, moment: str, status: str, what: str, hosts: list[str] | None = None, detail: str = "") -> None:
        event = {"cycle": self.number, "time": moment, "status": status, "what": what, "detail": detail}
        self._timeline.append(event | {"hosts": some(hosts or (), _HOSTS_IN_AN_EVENT)})

    def _merged_alarms(self) -> list[Check]:
        return [
            replace(row, name=f"{name} warnings") if status == WARN and (name, FAIL) in self._alarms else row
            for (name, status), row in self._alarms.items()
        ]

    def _recurring(self) -> list[Check]:
        """One crash convicts nobody. So many on one host that chance does not explain them are its repeat."""
        rows, hosts = [], len(self._all_hosts)
        for name, counts in self._suspected.items():
            action, events = "It comes back with this host alone. Drain it.", counts.total()
            first = {host: each for each in findings_of(self._alarms[name, WARN])[::-1] for host in each.involved}
            findings = [
                msgspec.structs.replace(
                    first[host],
                    measured=f"{first[host].measured} (in {count} of {self.number} cycles)",
                    action=action,
                    hosts=[host],
                    involved=[],
                )
                for host, count in counts.items()
                if host in first and hosts * _binomial_tail(count, events, 1 / hosts) < _BY_CHANCE
            ]
            rows += [judged(name.removesuffix("once") + "again and again", findings, "")] if findings else []
        return rows

    def _of_the_whole(self) -> list[Check]:
        tried = [each for each in self._cycles if not each["is_cut_short"]]
        complete, budget = sum(each["is_complete"] for each in tried), self.header.plan.budget or 0
        progress = f"{self.number} cycles, in {self.seconds / 3600:.3g} of {budget / 3600:.3g} hours"
        if not self.is_complete:
            return [Check.missing("burn-in", f"it is still going, or was stopped, after {progress}")]
        why = f"only {complete} of {len(tried)} cycles measured all" + "".join(
            f" ({row.name}: {row.detail})" for row in self._lapses
        )
        if 2 * complete <= len(tried):
            return [Check.missing("burn-in", why)]
        rows = [Check("burn-in", PASS, progress) if complete == len(tried) else Check("burn-in", WARN, why)]
        if gone := [host for host in self._all_hosts if host not in self._hosts]:
            rows.append(
                Check("burn-in hosts", WARN, f"{some(gone)} did not come back after a restart, so are not good")
            )
        return rows

    def _good_hosts(self, guilty: set[str]) -> list[str]:
        """Those that never failed, are still there, and passed most cycles in full."""
        passed, complete = self._counts["passed"], sum(each["is_complete"] for each in self._cycles)
        present = (host for host in self._hosts if host not in guilty and host not in self._lost)
        return [host for host in present if self.is_complete and 2 * passed[host] > complete]

    def _with_worst(self, row: Check) -> Check:
        if row.name not in self._worst:
            return row
        terms = _worse_of(row.data.get("terms", {}), self._worst[row.name], self.header.expectations.contract.stated())
        return replace(row, data=row.data | {"terms": terms})


def _is_alarm(row: Check) -> bool:
    return row.status in (FAIL, WARN) or row.is_required


def _was_killed(result: Result) -> bool:
    return any(row.name == "end" for row in result.checks)


def _key(row: Check, finding: Finding) -> tuple[object, ...]:
    """Findings with the same key are the same fault, whatever their figures."""
    is_of_one = len(finding.involved) == 1
    where = tuple(finding.hosts or (finding.involved if is_of_one else ()))
    return row.name, row.status, finding.excuse, finding.component, where, *re.findall(r"Xid \d+", finding.measured)


def _with_figures(row: Check, latest: Check | None) -> Check:
    figures = {key: part for key, part in (latest.data if latest else {}).items() if key in ("charts", "terms")}
    return replace(row, speeds=latest.speeds if latest else {}, data=figures | row.data)


def _worst_hosts(terms: dict[str, dict[str, Any]], stated: dict[str, Any]) -> dict[str, dict[str, Any]]:
    worst = {key: TERMS[key].worst(stated[key], values.values()) for key, values in terms.items() if values}
    return {
        key: {next(host for host, each in terms[key].items() if each == value): value} for key, value in worst.items()
    }


def _worse_of(
    ours: dict[str, dict[str, Any]], theirs: dict[str, dict[str, Any]], stated: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    merged = {key: dict(values) for key, values in ours.items()}
    for key, values in theirs.items():
        own = merged.setdefault(key, {})
        own |= {host: TERMS[key].worst(stated[key], (value, own.get(host, value))) for host, value in values.items()}
    return merged


def _binomial_tail(least: int, trials: int, chance: float) -> float:
    """A bound on the chance of at least that many hits: any choice of so many trials may be the hits."""
    ways = math.lgamma(trials + 1) - math.lgamma(least + 1) - math.lgamma(trials - least + 1)
    return math.exp(min(0.0, ways + least * math.log(chance)))
