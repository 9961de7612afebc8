# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The report of a script that has a `History` and no run, and so no verdict."""

from pathlib import Path

from seatrial.base.console import say
from seatrial.base.files import set_aside, write_atomically
from seatrial.results.metrics import read_rows
from seatrial.results.report.digest import Digest
from seatrial.results.report.page import html_page
from seatrial.results.report.runs import RunView
from seatrial.results.report.terminal import show_runs
from seatrial.results.result import Result


def report_metrics(metrics: Path, folder: Path, name: str | None) -> None:
    run = RunView(name or folder.resolve().name, "-", Result("script"), Digest(read_rows(metrics)), folder)
    show_runs([run])
    if metrics.exists() and folder.resolve() != metrics.parent.resolve():
        set_aside(folder / metrics.name)
        write_atomically(folder / metrics.name, metrics.read_bytes())
    write_atomically(folder / "report.html", html_page([run]))
    say(f"Wrote {folder / 'report.html'}")
