# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A finding: which part is at fault, the evidence, and what to do. It travels in a check's `data`."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from seatrial.base.console import some
from seatrial.results.result import FAIL, PASS, WARN, Check

_MOST_IN_DETAIL = 3
WHOLE_CLUSTER = "*"
"""In place of a host's name."""


class Component(str, enum.Enum):
    HOST = "host"
    DEVICE = "device"
    NIC = "NIC"
    LINK = "link"
    SWITCH_GROUP = "switch group"
    FLEET = "fleet"


class Finding(msgspec.Struct, frozen=True):
    component: Component
    subject: str
    measured: str
    expected: str
    action: str
    hosts: list[str] = []
    """The guilty, and nobody else."""
    involved: list[str] = []
    """Further hosts that it takes to see this again."""
    local_ranks: list[int] = []
    """Of the one guilty host, where the fault is known to be theirs."""
    serials: list[str] = []
    repeat: str = ""
    """The seatrial command that shows it again."""
    vendor_test: str = ""
    """The same test in other tools, as lines for a shell."""
    cycle: int = 0
    """Of a burn-in: in which it first showed."""
    excuse: str = ""
    """Why it no longer counts, if it was waived or has been repaired."""

    def __str__(self) -> str:
        if not self.subject:
            return self.measured
        return f"{self.subject}: {self.measured}; expected {self.expected}. {self.action}"


class Chart(msgspec.Struct, frozen=True):
    """One measure by host, for which more is better. A host of several ranks shows its worst."""

    values: dict[str, float]
    floor: float | None = None
    """What a host had to reach: the higher of its floor and its peers' threshold."""
    devices: dict[str, list[float | None]] = {}
    """Each rank's own value, where a host has several."""


def judged(
    name: str,
    findings: Sequence[Finding],
    good: str,
    status: str = FAIL,
    speeds: Mapping[str, float] | None = None,
    charts: Mapping[str, Chart] | None = None,
    **data: Any,
) -> Check:
    """PASS with `good`, or else `status` with the findings."""
    more = f" And {len(findings) - _MOST_IN_DETAIL} more." * (len(findings) > _MOST_IN_DETAIL)
    detail = " ".join(map(str, findings[:_MOST_IN_DETAIL])) + more if findings else good
    hosts = list(dict.fromkeys(host for finding in findings for host in finding.hosts))
    parts = {"findings": list(findings), "charts": dict(charts or {})}
    data |= {key: msgspec.to_builtins(part) for key, part in parts.items() if part}
    return Check(name, status if findings else PASS, detail, hosts, dict(speeds or {}), data)


def findings_of(check: Check) -> list[Finding]:
    """A warning or a failure that is only a sentence has that as its finding."""
    if "findings" not in check.data and check.status in (WARN, FAIL):
        return [Finding(Component.HOST if check.hosts else Component.FLEET, "", check.detail, "", "", check.hosts)]
    return msgspec.convert(check.data.get("findings", []), list[Finding])


def excused_of(check: Check) -> list[Finding]:
    return msgspec.convert(check.data.get("excused", []), list[Finding])


def with_findings(check: Check, findings: Sequence[Finding], excused: Sequence[Finding] = ()) -> Check:
    """The row with these in place of its own. It passes if only excused ones are left."""
    data = {key: part for key, part in check.data.items() if key not in ("findings", "excused")}
    data |= {"excused": msgspec.to_builtins(list(excused))} if excused else {}
    good = some((f"{each.excuse}: {each}" for each in excused), _MOST_IN_DETAIL)
    row = judged(check.name, findings, good or check.detail, check.status, check.speeds)
    return replace(row, data=data | row.data)


def excusing(check: Check, excuse: str, hosts_of: Callable[[Finding], list[str] | None]) -> Check:
    """`hosts_of` says for which of a finding's hosts the excuse holds, or None if it does not hold at all."""
    kept, excused = [], []
    for finding in findings_of(check):
        if (hosts := hosts_of(finding)) is None:
            kept.append(finding)
            continue
        excused.append(msgspec.structs.replace(finding, hosts=hosts, excuse=excuse))
        if others := [host for host in finding.hosts if host not in hosts]:
            kept.append(msgspec.structs.replace(finding, hosts=others))
    return with_findings(check, kept, [*excused_of(check), *excused]) if excused else check


def charts_of(check: Check) -> dict[str, Chart]:
    return msgspec.convert(check.data.get("charts", {}), dict[str, Chart])
