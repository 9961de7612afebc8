# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Measures by date, with those that drift first: of each host in acceptances, or of each run in benchmarks."""

import collections
import csv
import io
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.base.console import figure, some
from seatrial.results.findings import charts_of
from seatrial.results.report.runs import RunView
from seatrial.results.report.tables import Table
from seatrial.results.result import FAIL, timestamp

_CLUSTER = "(cluster)"
_MOST_DATES = 8


@dataclass(frozen=True)
class Series:
    subject: str
    """A host, or a case at one size."""
    measure: str
    values: dict[int, float]
    """By the place of their run in time."""
    is_higher_better: bool = True

    @property
    def drift(self) -> float:
        """The last value against the median of the older half, so that a slow slide adds up."""
        values = list(self.values.values())
        usual = statistics.median(values[: max(1, len(values) // 2)])
        return (values[-1] - usual) / abs(usual) if usual else 0.0


class Trend:
    def __init__(self, runs: list[RunView], series: list[Series], subject: str, changed_at: Sequence[int] = ()) -> None:
        """`runs` are in the order of their dates. `subject` says what the series are of."""
        self.runs, self.subject, self.changed_at = runs, subject, changed_at
        self.series = sorted(series, key=lambda each: each.drift if each.is_higher_better else -each.drift)

    def runs_table(self) -> Table:
        table = [["date", "run", "verdict", "hosts", "at fault"]]
        for run in self.runs:
            hosts = len(run.result.topology.get("hosts", ()))
            failed = [check.name for check in run.result.checks if check.status == FAIL]
            table.append([date_of(run), run.name, run.verdict, str(hosts), some(run.result.guilty() or failed, 3)])
        return table

    def by_subject(self) -> dict[str, list[Series]]:
        """The one that got worse most comes first."""
        subjects = collections.defaultdict(list)
        for each in self.series:
            subjects[each.subject].append(each)
        return subjects

    def table(self, series: list[Series], most_dates: int = _MOST_DATES) -> Table:
        """Of many dates, evenly spaced ones from the first to the last."""
        last, steps = len(self.runs) - 1, min(most_dates, len(self.runs)) - 1
        places = [round(step * last / steps) for step in range(steps + 1)]
        rows = [
            [each.subject, each.measure, f"{each.drift:+.0%}" if len(each.values) > 1 else "-"]
            + [figure(each.values.get(place)) for place in places]
            for each in series
        ]
        return [[self.subject, "measure", "drift", *(date_of(self.runs[place])[:10] for place in places)], *rows]

    def csv(self) -> str:
        stream = io.StringIO()
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(("date", "run", self.subject, "measure", "value"))
        for each in self.series:
            for place, value in each.values.items():
                run = self.runs[place]
                writer.writerow((time_of(run), *map(_as_text, (run.name, each.subject, each.measure)), value))
        return stream.getvalue()


def trend_of_acceptances(runs: list[RunView]) -> Trend:
    runs = by_date(runs)
    values: dict[tuple[str, str], dict[int, float]] = collections.defaultdict(dict)
    for place, run in enumerate(runs):
        for check in run.result.checks:
            charts = charts_of(check)
            for name, speed in check.speeds.items() if not charts else ():
                values[_CLUSTER, f"{check.name}: {name}"][place] = speed
            for name, chart in charts.items():
                for host, value in chart.values.items():
                    values[host, name][place] = value
    return Trend(runs, [Series(*key, own) for key, own in values.items()], "host")


def are_acceptances(runs: list[RunView]) -> bool:
    return len(runs) > 1 and all(run.result.case == "accept" and "good_hosts" in run.result.summary for run in runs)


def by_date(runs: Sequence[RunView]) -> list[RunView]:
    return sorted(runs, key=time_of)


def time_of(run: RunView) -> str:
    """Release 0.1.0 recorded none, so its files' own must do."""
    if recorded := run.result.ended or run.result.started:
        return recorded
    written = next((path for path in (run.folder / "result.json", run.folder) if path.exists()), run.folder)
    return timestamp(written.stat().st_mtime)


def date_of(run: RunView) -> str:
    return time_of(run)[:16].replace("T", " ")


def _as_text(cell: str) -> str:
    """A spreadsheet would take it for a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
