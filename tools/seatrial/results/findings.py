# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A finding: which part is at fault, the evidence, and what to do. It travels in a check's `data`."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from seatrial.results.result import FAIL, PASS, Check

_MOST_IN_DETAIL = 3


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

    def __str__(self) -> str:
        return f"{self.subject}: {self.measured}; expected {self.expected}. {self.action}"


class Chart(msgspec.Struct, frozen=True):
    """One measure by host, for which more is better. A host of several ranks shows its worst."""

    values: dict[str, float]
    floor: float | None = None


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
    return msgspec.convert(check.data.get("findings", []), list[Finding])


def charts_of(check: Check) -> dict[str, Chart]:
    return msgspec.convert(check.data.get("charts", {}), dict[str, Chart])
