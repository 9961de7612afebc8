# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Every speed, version and setting that differs from an earlier result's, by host."""

from typing import Any

import msgspec

from seatrial.results.findings import charts_of
from seatrial.results.result import Result

_NOTICEABLE = 0.05
_CLUSTER = "(cluster)"
_SETTINGS = ("budget", "device", "floors", "only")


def changes_since(baseline: Result, result: Result) -> list[dict[str, str]]:
    """Of the hosts and the speeds that both have. A speed is listed if it moved by a twentieth."""
    then, now = facts_by_host(baseline), facts_by_host(result)
    changes = []
    if then.keys() != now.keys():
        both = f"{len(now) - 1}, of which {len(now.keys() & then.keys()) - 1} are compared"
        changes.append({"host": _CLUSTER, "what": "hosts", "before": str(len(then) - 1), "after": both})
    if len(then) != len(now):  # The speeds of the whole depend on its size.
        now[_CLUSTER] = {name: fact for name, fact in now[_CLUSTER].items() if not isinstance(fact, float)}
    for host in (each for each in now if each in then):
        for what in dict.fromkeys([*now[host], *then[host]]):
            before, after = then[host].get(what), now[host].get(what)
            if isinstance(before, float) and isinstance(after, float):
                if before and abs(after / before - 1) >= _NOTICEABLE:
                    moved = f"{after:.4g} ({after / before - 1:+.0%})"
                    changes.append({"host": host, "what": what, "before": f"{before:.4g}", "after": moved})
            elif before != after and not any(isinstance(each, float) for each in (before, after)):
                changes.append({"host": host, "what": what, "before": _text(before), "after": _text(after)})
    return changes


def facts_by_host(result: Result) -> dict[str, dict[str, Any]]:
    stated = {name: result.config.get(name) for name in _SETTINGS} | result.versions
    cluster: dict[str, Any] = {
        name: str(value) for name, value in stated.items() if value and name not in ("seatrial", "python")
    }
    inventory = msgspec.convert(result.summary.get("inventory") or {}, dict[str, dict[str, Any] | None])
    facts = {_CLUSTER: cluster} | {host: dict(own or {}) for host, own in inventory.items()}
    for check in result.checks:
        cluster |= {f"{check.name}: {name}": float(speed) for name, speed in check.speeds.items()}
        for name, chart in charts_of(check).items():
            for host, value in chart.values.items():
                facts.setdefault(host, {})[name] = value
    return facts


def _text(value: object) -> str:
    return "-" if value is None else str(value)
