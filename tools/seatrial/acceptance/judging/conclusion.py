# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The last step of every verdict: against the contract's lines, a first run, a baseline and `--strict`. Pure."""

from typing import Any

from seatrial.acceptance.judging.amendment import amended
from seatrial.acceptance.judging.waivers import describe_waivers
from seatrial.acceptance.measurements import Header
from seatrial.results.baseline import compare_speeds
from seatrial.results.changes import changes_since
from seatrial.results.findings import WHOLE_CLUSTER, excused_of, findings_of
from seatrial.results.result import FAIL, Check, Result, day_of, result_from, seconds_of
from seatrial.spec.terms import TERMS


def concluded(result: Result, header: Header, *, is_complete: bool) -> Result:
    expected, contract = header.expectations, header.expectations.contract
    result.summary["occasion"] = header.occasion | ({"cluster": contract.cluster} if contract.cluster else {})
    if expected.amends:
        result = amended(result_from(expected.amends), result)
    result.config |= {"floors": contract.stated(), "strict": expected.strict}
    if not contract.is_empty:
        lines = [_line(key, stated, result.checks) for key, stated in contract.stated().items()]
        result.summary["contract"] = {"source": contract.source, "lines": lines}
        today = day_of(seconds_of(str(result.ended)))
        result.summary["waivers"] = describe_waivers(contract.waivers, result.checks, today)
    if expected.baseline:
        baseline = result_from(expected.baseline)
        result.checks += compare_speeds(result, baseline, expected.margin, is_complete=is_complete)
        result.summary["changes"] = changes_since(baseline, result)
    if expected.strict and is_complete:
        result.make_strict()
    has_nameless = any(check.status == FAIL and not check.hosts for check in result.checks)
    result.summary["good_hosts_pass"] = bool(result.summary["good_hosts"]) and not has_nameless
    return result


def _line(key: str, stated: Any, rows: list[Check]) -> dict[str, str]:
    """Against the worst that was measured."""
    term = TERMS[key]
    line = {"key": key, "title": term.title, "stated": term.demand(stated)}
    found = [(value, host, row) for row in rows for host, value in row.data.get("terms", {}).get(key, {}).items()]
    if not found:
        return line | {"measured": "", "host": "", "state": "not measured"}
    worst = term.worst(stated, (value for value, _, _ in found))
    short = [(host, row) for value, host, row in found if not term.is_met(stated, value)]
    if not short:
        state = "met"
    elif any(
        row.status == FAIL and (host in row.hosts or _has_nameless(row) or host == WHOLE_CLUSTER) for host, row in short
    ):
        state = "missed"
    else:
        state = "waived" if any(excused_of(row) for _, row in short) else "not confirmed"
    hosts = {host for value, host, _ in found if value == worst}
    is_one_host = len(hosts) == 1 < len(found) and WHOLE_CLUSTER not in hosts
    return line | {"measured": term.text(worst), "host": hosts.pop() if is_one_host else "", "state": state}


def _has_nameless(row: Check) -> bool:
    return any(not each.hosts for each in findings_of(row))
