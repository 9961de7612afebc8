# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The page's pictures, each as a data URI, so that nothing in a label can reach the page."""

import base64
import io
import math
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from seatrial.base.console import printable
from seatrial.results.report.runs import RunView, curves_of

_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
}
_MOST_NAMED_HOSTS = 32
_MOST_BARS, _SLOWEST = 128, 10


def charts(runs: list[RunView]) -> list[tuple[str, str]]:
    """Titles and pictures."""
    with matplotlib.rc_context(_STYLE):
        figures = [
            *_curves(runs),
            *(pair for run in runs for draw in (_rank_times, _bandwidth, _heat_map) for pair in draw(run)),
        ]
        return [(title, _data_uri(figure)) for title, figure in figures]


def _axes(x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(4.6, 2.8), layout="constrained")
    return figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


def _curves(runs: list[RunView]) -> Iterator[tuple[str, Figure]]:
    for metric in curves_of(runs):
        if shown := [run for run in runs if run.worth_plotting(metric)]:
            figure, axes = _axes("step", "")
            lines = []
            for run in shown:
                # Every other run is dashed, since equal losses would hide one another.
                number, (steps, values) = runs.index(run), run.curve(metric)
                style = ("--" if number % 2 else "-") + "." * (len(steps) < 30)
                lines += axes.plot(steps, values, style, color=f"C{number}")
            if len(runs) > 1:
                axes.legend(lines, [printable(run.name) for run in shown])
            if metric.endswith("per_second"):
                axes.set_ylim(bottom=0)
            yield printable(metric).replace("_", " ").capitalize(), figure


def _rank_times(run: RunView) -> Iterator[tuple[str, Figure]]:
    if times := run.digest.rank_medians():
        is_whole = len(times) <= _MOST_BARS and len(times) == max(times) + 1
        if not is_whole:
            by_step, by_data = (sorted(times, key=lambda rank, at=at: -times[rank][at]) for at in (0, 1))  # type: ignore[misc]
            times = {rank: times[rank] for rank in sorted({*by_step[:_SLOWEST], *by_data[:_SLOWEST]})}
        figure, axes = _axes("rank" if is_whole else "the slowest ranks", "median ms a step")
        for column, (label, colour) in enumerate((("whole step", "#b8c4d6"), ("waiting for data", "#d9730d"))):
            axes.bar(range(len(times)), [each[column] * 1e3 for each in times.values()], label=label, color=colour)
        if is_whole:
            axes.locator_params("x", integer=True)
        else:
            axes.set_xticks(range(len(times)), list(times), rotation=90)
        axes.margins(y=0.25)
        axes.legend(ncols=2, loc="upper center")
        yield f"Step time by rank: {run.name}", figure


def _bandwidth(run: RunView) -> Iterator[tuple[str, Figure]]:
    if data := run.data("bandwidth"):
        figure, axes = _axes("bytes, as a power of two", "bus bandwidth, GB/s")
        for operation in dict.fromkeys(row["operation"] for row in data["bandwidth"]):
            rows = [row for row in data["bandwidth"] if row["operation"] == operation]
            axes.plot(
                [math.log2(row["bytes"]) for row in rows], [row["busbw"] for row in rows], marker=".", label=operation
            )
        axes.legend(fontsize=7)
        yield f"Collectives: {run.name}", figure


def _heat_map(run: RunView) -> Iterator[tuple[str, Figure]]:
    if data := run.data("links"):
        hosts = [printable(host) for host in data["hosts"]]
        grid = [[math.nan] * len(hosts) for _ in hosts]
        for one, other, rate, _ in data["links"]:
            grid[one][other] = grid[other][one] = rate
        figure, axes = _axes("", "")
        figure.colorbar(axes.imshow(grid, vmin=0, interpolation="none"), label="GB/s")
        if len(hosts) <= _MOST_NAMED_HOSTS:
            axes.set_xticks(range(len(hosts)), hosts, rotation=90)
            axes.set_yticks(range(len(hosts)), hosts)
        yield f"Host to host: {run.name}", figure


def _data_uri(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
