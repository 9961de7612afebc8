# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Plot runs in the terminal, and write one self-contained HTML page. Runs may be unfinished."""

from pathlib import Path

from seatrial.base.console import say
from seatrial.base.files import write_atomically
from seatrial.base.flags import Parser
from seatrial.results.report.page import html_page, trend_page
from seatrial.results.report.runs import read_runs
from seatrial.results.report.terminal import show_runs, show_trend
from seatrial.results.report.trend import Trend, is_a_trend


def main(words: list[str]) -> int:
    parser = Parser("seatrial report", description=__doc__)
    parser.add_argument(
        "folders", type=Path, nargs="+", metavar="RUN_DIR", help="several are compared; acceptances by host and date"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: report.html in the first folder")
    args = parser.parse(words)
    runs = read_runs(args.folders)
    page = args.output or args.folders[0] / "report.html"
    if is_a_trend(runs):
        trend, table = Trend(runs), page.with_name(page.name.removesuffix(".html") + ".csv")
        show_trend(trend)
        write_atomically(page, trend_page(trend))
        write_atomically(table, trend.csv())
        say(f"Wrote {page} and {table}")
        return 0
    show_runs(runs)
    write_atomically(page, html_page(runs))
    say(f"Wrote {page}")
    return 0
