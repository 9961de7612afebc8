# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Several acceptances: each host's measures by date, with those that drift first."""

import collections
import csv
import io
import statistics
from dataclasses import dataclass

from seatrial.base.console import figure, some
from seatrial.results.findings import charts_of
from seatrial.results.report.runs import RunView
from seatrial.results.report.tables import Table

_CLUSTER = "(cluster)"
_MOST_DATES = 8


@dataclass(frozen=True)
class Series:
    host: str
    measure: str
    values: dict[int, float]
    """By the place of their run in time."""

    @property
    def drift(self) -> float:
        """The last value against the median of the older half, so that a slow slide adds up."""
        values = list(self.values.values())
        usual = statistics.median(values[: max(1, len(values) // 2)])
        return values[-1] / usual - 1 if usual else 0.0


class Trend:
    def __init__(self, runs: list[RunView]) -> None:
        self.runs = sorted(runs, key=lambda run: run.result.ended or "")
        values: dict[tuple[str, str], dict[int, float]] = collections.defaultdict(dict)
        for place, run in enumerate(self.runs):
            for check in run.result.checks:
                charts = charts_of(check)
                for name, speed in check.speeds.items() if not charts else ():
                    values[_CLUSTER, f"{check.name}: {name}"][place] = speed
                for name, chart in charts.items():
                    for host, value in chart.values.items():
                        values[host, name][place] = value
        self.series = sorted((Series(*key, own) for key, own in values.items()), key=lambda each: each.drift)

    def runs_table(self) -> Table:
        table = [["date", "run", "verdict", "hosts", "at fault"]]
        for run in self.runs:
            hosts = len(run.result.topology.get("hosts", ()))
            table.append([_date(run), run.name, run.verdict, str(hosts), some(run.result.guilty())])
        return table

    def by_host(self) -> dict[str, list[Series]]:
        """The host with the greatest fall comes first."""
        hosts = collections.defaultdict(list)
        for each in self.series:
            hosts[each.host].append(each)
        return hosts

    def table(self, series: list[Series], most_dates: int = _MOST_DATES) -> Table:
        """Of many dates, evenly spaced ones from the first to the last."""
        last, steps = len(self.runs) - 1, min(most_dates, len(self.runs)) - 1
        places = [round(step * last / steps) for step in range(steps + 1)]
        rows = [
            [each.host, each.measure, f"{each.drift:+.0%}" if len(each.values) > 1 else "-"]
            + [figure(each.values.get(place)) for place in places]
            for each in series
        ]
        return [["host", "measure", "drift", *(_date(self.runs[place])[:10] for place in places)], *rows]

    def csv(self) -> str:
        stream = io.StringIO()
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(("date", "run", "host", "measure", "value"))
        for each in self.series:
            for place, value in each.values.items():
                run = self.runs[place]
                writer.writerow((run.result.ended, *map(_as_text, (run.name, each.host, each.measure)), value))
        return stream.getvalue()


def is_a_trend(runs: list[RunView]) -> bool:
    return len(runs) > 1 and all(run.result.case == "accept" and "good_hosts" in run.result.summary for run in runs)


def _date(run: RunView) -> str:
    return (run.result.ended or "")[:16].replace("T", " ")


def _as_text(cell: str) -> str:
    """A spreadsheet would take it for a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
