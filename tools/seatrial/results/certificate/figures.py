# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The appendices' figures. A few hosts get a row each, and a large fleet gets distributions and a map."""

import collections
import statistics
from dataclasses import dataclass, field

from seatrial.results.findings import Chart, charts_of
from seatrial.results.result import Result

MOST_HOSTS_WITH_A_ROW = 16
_BINS, _SLOWEST, _MOST_VALUES_OF_A_FACT = 40, 3, 8
_LATE = " in its last third"


@dataclass(frozen=True)
class Row:
    name: str
    values: list[float | None]
    """One for each measure."""


@dataclass(frozen=True)
class Distribution:
    title: str
    bins: list[tuple[int, bool]]
    """The count of each, and whether it lies below what was required."""
    low: float
    high: float
    median: float
    required: float | None
    slowest: list[tuple[str, float]]

    def percent(self, value: float) -> float:
        return 100 * (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Figures:
    charts: dict[str, Chart]
    rows: list[Row]
    distributions: list[Distribution] = field(default_factory=list)
    map: list[tuple[str, str]] = field(default_factory=list)
    """Each host in the job's order, with its state."""


@dataclass(frozen=True)
class Inventory:
    shared: dict[str, str]
    groups: dict[str, dict[str, list[str]]]
    """For a fact with a few values, the hosts that have each."""
    own: dict[str, dict[str, str]]
    """By host, the other facts. In a large fleet, only of those at fault."""


def of(result: Result) -> Figures:
    """The figure of a test's last third is shown only where it fell short."""
    every = {name: chart for row in result.checks for name, chart in charts_of(row).items()}
    charts = {name: chart for name, chart in every.items() if _LATE not in name or _is_short(chart)}
    hosts, guilty, good = result.topology.get("hosts", []), set(result.guilty()), set(result.summary["good_hosts"])
    rows = [row for host in _with_a_row(result) for row in _rows_of(host, list(charts.values()))]
    if len(hosts) <= MOST_HOSTS_WITH_A_ROW:
        return Figures(charts, rows)
    required = [chart.floor or 0 for chart in charts.values()]
    rows = [row for row in rows if any(each and each < least for each, least in zip(row.values, required, strict=True))]
    states = [(host, "failed" if host in guilty else "good" if host in good else "open") for host in hosts]
    return Figures(charts, rows, [_distribution(name, chart) for name, chart in charts.items() if chart.values], states)


def inventory_of(result: Result) -> Inventory:
    inventory = {host: own for host, own in (result.summary.get("inventory") or {}).items() if own}
    by_fact: dict[str, dict[str, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for name in dict.fromkeys(name for own in inventory.values() for name in own):
        for host, own in inventory.items():
            by_fact[name][own.get(name, "-")].append(host)
    most = min(_MOST_VALUES_OF_A_FACT, len(inventory) - 1)
    unique = [name for name, values in by_fact.items() if len(values) > max(most, 1)]
    listed = (host for host in _with_a_row(result) if unique and host in inventory)
    return Inventory(
        {name: next(iter(values)) for name, values in by_fact.items() if len(values) == 1},
        {name: values for name, values in by_fact.items() if 1 < len(values) <= most},
        {host: {name: inventory[host].get(name, "-") for name in unique} for host in listed},
    )


def _with_a_row(result: Result) -> list[str]:
    hosts: list[str] = result.topology.get("hosts", [])
    return hosts if len(hosts) <= MOST_HOSTS_WITH_A_ROW else result.guilty()[: MOST_HOSTS_WITH_A_ROW // 2]


def _is_short(chart: Chart) -> bool:
    return min(chart.values.values(), default=0) < (chart.floor or 0)


def _rows_of(host: str, charts: list[Chart]) -> list[Row]:
    """A measure of the whole host stands in its first rank's row."""
    columns = [chart.devices.get(host, [chart.values.get(host)]) for chart in charts]
    count = max(map(len, columns), default=0)
    return [
        Row(f"{host}:{rank}" if count > 1 else host, [own[rank] if rank < len(own) else None for own in columns])
        for rank in range(count)
    ]


def _distribution(title: str, chart: Chart) -> Distribution:
    values = [each for own in chart.devices.values() for each in own if each is not None] or [*chart.values.values()]
    low, high = 0.98 * min(*values, chart.floor or values[0]), 1.02 * max(*values, chart.floor or 0) or 1
    width = (high - low) / _BINS
    counts = collections.Counter(int((value - low) / width) for value in values)
    bins = [(counts[index], low + (index + 0.5) * width < (chart.floor or 0)) for index in range(_BINS)]
    slowest = sorted(chart.values.items(), key=lambda entry: entry[1])[:_SLOWEST]
    return Distribution(title, bins, low, high, statistics.median(values), chart.floor, slowest)
