# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The first verdict, amended by a retest of some of its hosts. Pure."""

import functools
import statistics
from dataclasses import replace
from typing import Any

import msgspec

from seatrial.results.findings import (
    Chart,
    Component,
    Finding,
    charts_of,
    excusing,
    judged,
)
from seatrial.results.result import FAIL, PASS, WARN, Check, Result

_IN_THE_RETEST = " (retest)"


def hosts_to_retest(first: Result) -> list[str]:
    """The guilty; and those that could not be judged in full, while others could."""
    good, guilty = first.summary["good_hosts"], first.guilty()
    return [host for host in first.topology["hosts"] if host in guilty or (good and host not in good)]


def amended(first: Result, retest: Result) -> Result:
    """A host is cleared if it passed the whole retest, and reached what the first fleet had to."""
    took_part = retest.topology["hosts"]
    retested = [host for host in hosts_to_retest(first) if host in took_part]
    rows = [row for row in retest.checks if row.status in (FAIL, WARN) or row.is_required or "excused" in row.data]
    rows += _against_first_fleet(first, retest, retested)
    if not retested:
        rows.append(Check("--retest", FAIL, "none of the hosts that had failed took part"))
    guilty = {host for row in rows if row.status == FAIL for host in row.hosts}
    is_sound = not any(row.status == FAIL and not row.hosts for row in rows)
    # A first run of one host could not call it good, and neither can this.
    is_lone = len(first.topology["hosts"]) == 1 and retest.verdict == PASS
    passed = set(took_part if is_lone else retest.summary["good_hosts"]) - guilty if is_sound else set()
    cleared = [host for host in retested if host in passed]

    excuse = f"cleared by the retest of {str(retest.started)[:10]}"
    earlier = [row for row in first.checks if not _is_superseded(row, cleared, first)]
    earlier = [excusing(row, excuse, functools.partial(_cleared_of, cleared)) for row in earlier]
    checks = [_with_new_figures(row, retest, cleared) for row in earlier]
    checks += [replace(row, name=_unused(row.name + _IN_THE_RETEST, checks)) for row in rows]
    good = {*first.summary["good_hosts"], *(() if is_lone else cleared)} - guilty
    inventory, new = first.summary.get("inventory", {}), retest.summary.get("inventory", {})
    amendment = retest.summary["occasion"] | {
        "started": retest.started,
        "seconds": retest.summary["seconds"],
        "retested": retested,
        "partners": [host for host in took_part if host not in retested],
        "cleared": cleared,
        "changes": [each for host in retested for each in _replaced(host, inventory.get(host), new.get(host))],
        "amends_sha256": first.summary.get("measurements_sha256", ""),
    }
    summary = {key: value for key, value in first.summary.items() if key not in ("changes", "result_sha256")} | {
        "good_hosts": [host for host in first.topology["hosts"] if host in good],
        "inventory": inventory | {host: new[host] for host in retested if host in new},
        "amendments": [*first.summary.get("amendments", ()), amendment],
    }
    return replace(
        first, checks=checks, summary=summary, ended=retest.ended, interrupted=retest.interrupted, is_redacted=True
    )


def _is_superseded(row: Check, cleared: list[str], first: Result) -> bool:
    """`--strict` is applied anew. What a host lacked, or an earlier retest did, is made good by a pass."""
    is_nameless = row.status == FAIL and not row.hosts
    if row.name.endswith(_IN_THE_RETEST) and (is_nameless or row.is_required):
        return bool(cleared)
    is_all_good = {*first.summary["good_hosts"], *cleared} >= set(first.topology["hosts"])
    return row.name == "strict" or (is_all_good and row.is_required)


def _unused(name: str, rows: list[Check]) -> str:
    while any(row.name == name for row in rows):
        name += _IN_THE_RETEST
    return name


def _cleared_of(cleared: list[str], finding: Finding) -> list[str] | None:
    hosts = [host for host in finding.hosts if host in cleared]
    is_half_a_link = finding.component is Component.LINK and hosts != finding.hosts
    return hosts if hosts and not is_half_a_link else None


def _against_first_fleet(first: Result, retest: Result, retested: list[str]) -> list[Check]:
    """A few hosts are poor peers for each other: all of them may be slow."""
    findings, compared = [], 0
    for name, chart in _charts(retest).items():
        if not (earlier := _counterpart(name, chart, _charts(first))) or not (least := earlier.floor):
            continue
        compared += 1
        slow = [host for host in retested if chart.values.get(host, least) < least]
        partners = [value for host, value in chart.values.items() if host not in retested]
        expected = f"at least {least:.3g}, as in the first run"
        if slow and partners and (level := statistics.median(partners)) < least:
            action = "The hosts that passed then are slow too, so find what has changed, and retest."
            findings.append(Finding(Component.FLEET, "the partners", f"{level:.3g} {name}", expected, action))
            continue
        for host in slow:
            measured = f"{chart.values[host]:.3g} {name}"
            findings.append(Finding(Component.HOST, host, measured, expected, "The repair is not enough.", [host]))
    return [judged("first fleet", findings, f"{compared} measures reach what the first run asked")] if compared else []


def _charts(result: Result) -> dict[str, Chart]:
    return {name: chart for row in result.checks for name, chart in charts_of(row).items()}


def _counterpart(name: str, chart: Chart, others: dict[str, Chart]) -> Chart | None:
    """In a fleet of several models, a measure's name ends in the model's."""
    alike = (
        each for label, each in others.items() if label.startswith(f"{name} of ") or name.startswith(f"{label} of ")
    )
    return others.get(name) or next((each for each in alike if not each.values.keys().isdisjoint(chart.values)), None)


def _with_new_figures(row: Check, retest: Result, cleared: list[str]) -> Check:
    def renewed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        return old | {host: new[host] for host in cleared if host in new}

    data, charts = dict(row.data), charts_of(row)
    for name, chart in charts.items():
        if new := _counterpart(name, chart, _charts(retest)):
            charts[name] = Chart(renewed(chart.values, new.values), chart.floor, renewed(chart.devices, new.devices))
    terms: dict[str, Any] = next((each.data.get("terms", {}) for each in retest.checks if each.name == row.name), {})
    data |= {"charts": msgspec.to_builtins(charts)} if charts else {}
    if "terms" in data:
        data["terms"] = {key: renewed(values, terms.get(key, {})) for key, values in data["terms"].items()}
    return replace(row, data=data)


def _replaced(host: str, before: dict[str, str] | None, after: dict[str, str] | None) -> list[dict[str, str]]:
    """What the repair has changed, such as a serial number."""
    both = ((name, text, (after or {}).get(name, text)) for name, text in (before or {}).items())
    return [{"host": host, "what": name, "before": old, "after": new} for name, old, new in both if old != new]
