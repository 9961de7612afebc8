# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""How long each check ran, and with which sizes. Pure."""

from collections.abc import Iterable
from typing import Any

import msgspec

from seatrial.acceptance.measurements import Measured
from seatrial.base.console import figure, size_text

_SIZES, _SHOWN = ("size", "sizes"), ("seconds", "windows", "repeats", "connections", "shards", "at_once")
_WITH_A_TIME_LIMIT_ONLY = ("reach", "health")


def method_of(about: str, measured: Iterable[Measured], seconds: float) -> dict[str, Any]:
    values: dict[str, set[float]] = {}
    rounds, largest_group = set(), 0
    for probe, request, number, ranks in {(m.probe, bytes(m.request), m.round, len(m.ranks)) for m in measured}:
        rounds.add(number)
        largest_group = max(largest_group, ranks)
        fields = {} if probe in _WITH_A_TIME_LIMIT_ONLY else msgspec.json.decode(request)
        for name in filter(fields.get, (*_SIZES, *_SHOWN)):
            values.setdefault(name, set()).update(fields[name] if name == "sizes" else [fields[name]])
    sizes = {name.replace("_", " "): _span(name, values[name]) for name in (*_SIZES, *_SHOWN) if name in values}
    return {
        "about": about,
        "seconds": round(seconds, 1),
        "rounds": len(rounds),
        "ranks": largest_group,
        "settings": sizes,
    }


def _span(name: str, values: set[float]) -> str:
    ends = dict.fromkeys((min(values), max(values)))
    return " to ".join(size_text(each) if name in _SIZES else figure(each) for each in ends)
