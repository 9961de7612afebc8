# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Known alarms. A waived finding stays in the result, and no longer counts against its hosts. Pure."""

import datetime
import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from seatrial.acceptance.judging.evidence import Evidence, Judgement
from seatrial.base.errors import suggestion
from seatrial.cluster.hostlist import expand_hosts, short_name
from seatrial.results.findings import Finding, excused_of, excusing, findings_of
from seatrial.results.result import Check
from seatrial.spec.contract import Waiver


def waive(evidence: Evidence, judgement: Judgement, today: datetime.date) -> Judgement:
    check = judgement.check
    for waiver in evidence.contract.waivers:
        if today <= waiver.until and _is_about(waiver, check):
            check = excusing(check, _excuse(waiver), functools.partial(_covered, waiver, hosts_of_waiver(waiver)))
    if check is judgement.check:
        return judgement
    excused, left = excused_of(check), findings_of(check)
    freed = {host for each in excused for host in each.hosts}
    if not all(each.hosts for each in excused) and all(each.hosts for each in left):
        freed.update(evidence.hosts)
    ranks = evidence.ranks_of(freed.difference(check.hosts, evidence.lost))
    return replace(judgement, check=check, passed={*judgement.passed, *ranks}.difference(judgement.unjudged))


def hosts_of_waiver(waiver: Waiver) -> set[str]:
    """As they are compared: a name without its domain matches the whole name."""
    return {host.lower() for pattern in waiver.hosts or () for host in expand_hosts(pattern)}


def describe_waivers(waivers: Sequence[Waiver], rows: Sequence[Check], today: datetime.date) -> list[dict[str, Any]]:
    """What became of each."""
    described = []
    for waiver in waivers:
        rows_about = [row for row in rows if _is_about(waiver, row)]
        if any(_waives_any(waiver, row) for row in rows_about):
            state = "applied"
        elif today > waiver.until:
            state = "expired"
        elif rows_about:
            state = "not needed"
        else:
            state = f"no check has this name.{suggestion(waiver.check, (row.name for row in rows))}"
        scope = [*(waiver.hosts or ["all hosts"]), *([f"Xid {waiver.xid}"] if waiver.xid else [])]
        terms = {"check": waiver.check, "for": ", ".join(scope), "reason": waiver.reason, "until": str(waiver.until)}
        described.append(terms | {"state": state})
    return described


def _waives_any(waiver: Waiver, row: Check) -> bool:
    names = hosts_of_waiver(waiver)
    return any(each.excuse == _excuse(waiver) and _covered(waiver, names, each) is not None for each in excused_of(row))


def _excuse(waiver: Waiver) -> str:
    return f"waived until {waiver.until} ({waiver.reason})"


def _is_about(waiver: Waiver, check: Check) -> bool:
    """A check's warnings have a row of their own beside its failures."""
    name = waiver.check.strip().lower()
    return check.name.lower() in (name, f"{name} warnings", f"{name} once")


def _covered(waiver: Waiver, names: set[str], finding: Finding) -> list[str] | None:
    def is_named(host: str) -> bool:
        return waiver.hosts is None or not names.isdisjoint((host.lower(), short_name(host)))

    if waiver.xid and not re.search(rf"\bXid {waiver.xid}\b", finding.measured):
        return None
    if finding.hosts:
        return list(filter(is_named, finding.hosts)) or None
    # What is no host's fault takes a waiver for all of them, unless it was seen on one alone.
    return [] if waiver.hosts is None or (len(finding.involved) == 1 and is_named(finding.involved[0])) else None
