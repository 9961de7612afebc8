# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""One HTML page that needs no other file and no network."""

from pathlib import Path

import jinja2

from seatrial.results.report import tables
from seatrial.results.report.charts import charts
from seatrial.results.report.runs import RunView
from seatrial.results.report.trend import Trend

_MOST_HOSTS = 64


def html_page(runs: list[RunView]) -> str:
    sections = []
    for run in runs:
        sections.append((f"Benchmark: {run.name}", tables.benchmark_table(run.result.summary.get("runs", []))))
        sections.append((f"Checks: {run.name}", tables.checks_table(run)))
        if len(run.result.attempts) > 1:
            sections.append((f"Attempts: {run.name}", tables.attempts_table(run)))
    return _page(runs, tables.overview(runs), charts(runs), sections)


def trend_page(trend: Trend) -> str:
    hosts = list(trend.by_host().items())
    sections = [(host, [row[1:] for row in trend.table(series)]) for host, series in hosts[:_MOST_HOSTS]]
    remark = (
        "The hosts whose measures fell most come first. Drift is the last value against the median of the older half."
    )
    remark += f" The CSV has the other {len(hosts) - _MOST_HOSTS:,} too." if hosts[_MOST_HOSTS:] else ""
    return _page(trend.runs, trend.runs_table(), [], sections, remark)


def _page(
    runs: list[RunView],
    overview: tables.Table,
    pictures: list[tuple[str, str]],
    sections: list[tuple[str, tables.Table]],
    remark: str = "",
) -> str:
    source = Path(__file__).with_name("page.html.j2").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(source).render(
        runs=runs,
        overview=overview,
        remark=remark,
        charts=pictures,
        sections=[(title, table) for title, table in sections if table[1:]],
        settings=tables.settings_table(runs),
    )
