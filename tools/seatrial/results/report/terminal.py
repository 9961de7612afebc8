# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Plots for people on ssh."""

import shutil
import sys

import plotext

from seatrial.base.console import print_table, printable, say
from seatrial.results.report import tables
from seatrial.results.report.runs import RunView, curves_of
from seatrial.results.report.trend import Trend

# Markers tell the runs apart where there is no colour.
_MARKERS = "*o+x#@%="
_MOST_SERIES, _MOST_DATES = 12, 5


def show_runs(runs: list[RunView]) -> None:
    for metric in curves_of(runs):
        say(_plot([run for run in runs if run.worth_plotting(metric)], metric))
    titled = [(f"{run.name}: {run.verdict}", tables.checks_table(run)) for run in runs]
    for title, table in (*titled, ("All runs", tables.overview(runs))):
        if table[1:]:
            if len(runs) > 1:
                say(printable(title))
            print_table(table[0], table[1:])
            say("")


def show_trend(trend: Trend) -> None:
    for table in (trend.runs_table(), trend.table(trend.series[:_MOST_SERIES], _MOST_DATES)):
        print_table(table[0], table[1:])
        say("")


def _plot(runs: list[RunView], metric: str) -> str:
    on_terminal = sys.stdout.isatty()
    plotext.clear_figure()
    plotext.theme("clear")
    plotext.limit_size(False, False)
    plotext.plot_size(min(shutil.get_terminal_size().columns, 110), 16)
    plotext.title(printable(metric).replace("_", " "))
    plotext.xlabel("step")
    for number, run in enumerate(runs):
        style = (
            {"marker": "braille", "color": 1 + number % 6}
            if on_terminal
            else {"marker": _MARKERS[number % len(_MARKERS)]}
        )
        plotext.plot(*run.curve(metric), label=printable(run.name) if len(runs) > 1 else None, **style)
    return str(plotext.build() if on_terminal else plotext.uncolorize(plotext.build()))
