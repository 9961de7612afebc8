# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Plot runs in the terminal, and write one self-contained HTML page. Runs may be unfinished."""

from pathlib import Path

from seatrial.base.console import say
from seatrial.base.flags import Parser
from seatrial.benchmark.report import report
from seatrial.results.report.runs import read_runs


def main(words: list[str]) -> int:
    parser = Parser("seatrial report", description=__doc__)
    about = "two are shown as before and after; many, and acceptances, by date"
    parser.add_argument("folders", type=Path, nargs="+", metavar="RUN_DIR", help=about)
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: report.html in the first folder")
    args = parser.parse(words)
    written = report(read_runs(args.folders), args.output or args.folders[0] / "report.html")
    say(f"Wrote {' and '.join(map(str, written))}")
    return 0
