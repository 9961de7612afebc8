# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""One HTML page that needs no other file and no network."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from seatrial.results.report import charts, tables
from seatrial.results.report.charts import Picture
from seatrial.results.report.runs import RunView
from seatrial.results.report.tables import Section
from seatrial.results.report.trend import Trend

_MOST_SUBJECTS = 64


def html_page(runs: list[RunView], leading: Sequence[Section] = (), pictures: Sequence[Picture] = ()) -> str:
    sections = []
    for run in runs:
        sections.append((f"Checks: {run.name}", tables.checks_table(run)))
        if len(run.result.attempts) > 1:
            sections.append((f"Attempts: {run.name}", tables.attempts_table(run)))
    return _page(
        runs,
        [*leading, ("All folders" if leading else "", tables.overview(runs))],
        [*pictures, *charts.of_runs(runs)],
        sections,
    )


def trend_page(trend: Trend, leading: Sequence[Section]) -> str:
    subjects = list(trend.by_subject().items())
    sections = [(subject, [row[1:] for row in trend.table(series)]) for subject, series in subjects[:_MOST_SUBJECTS]]
    remark = "What got worse most comes first. Drift is the last value against the median of the older half."
    remark += " A dotted line marks a date on which a setting changed." if trend.changed_at else ""
    remark += f" The CSV has the other {len(subjects) - _MOST_SUBJECTS:,} too." if subjects[_MOST_SUBJECTS:] else ""
    return _page(trend.runs, leading, charts.of_trend(trend), [*sections, ("Runs", trend.runs_table())], remark)


def _page(
    runs: list[RunView],
    leading: Sequence[Section],
    pictures: Sequence[Picture],
    sections: Sequence[Section],
    remark: str = "",
) -> str:
    source = Path(__file__).with_name("page.html.j2").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(source).render(
        runs=runs,
        leading=leading,
        remark=remark,
        charts=pictures,
        sections=sections,
        settings=tables.settings_table(runs),
    )
