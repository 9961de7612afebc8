# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Reading run folders, finished or not."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.errors import UsageError
from seatrial.results.folder import described_result
from seatrial.results.metrics import Row, read_rows
from seatrial.results.result import Result, read_result

UNFINISHED = "UNFINISHED"
_MOST_ROWS = 2000


@dataclass(frozen=True)
class RunView:
    name: str
    verdict: str
    result: Result
    rows: list[Row]

    def curve(self, metric: str) -> tuple[list[float], list[float]]:
        points = [
            (row["step"], row[metric])
            for row in self.rows
            if isinstance(row.get(metric), int | float) and "step" in row
        ]
        return [step for step, _ in points], [value for _, value in points]

    def worth_plotting(self, metric: str) -> bool:
        """Samples and tokens a second have the same shape, so a run shows only one."""
        doubled = metric == "samples_per_second" and self.curve("tokens_per_second")[0]
        return bool(self.curve(metric)[0]) and not doubled

    def median(self, metric: str) -> float | None:
        values = self.curve(metric)[1]
        return statistics.median(values[1:] or values) if values else None

    def per_rank(self, metric: str) -> list[float]:
        """Each rank's median, over the rows of the last world size."""
        lists = [row[metric] for row in self.rows if row.get(metric)]
        return [
            statistics.median(column)
            for column in zip(*(each for each in lists if len(each) == len(lists[-1])), strict=True)
        ]

    def data(self, key: str) -> dict[str, Any] | None:
        return next((check.data for check in self.result.checks if key in check.data), None)


def read_runs(folders: list[Path]) -> list[RunView]:
    """A benchmark's folder brings its runs along."""
    names = [folder.resolve().name for folder in folders]
    views = []
    for folder, name in zip(folders, names, strict=True):
        views.append(view := _read(folder, name if names.count(name) == 1 else str(folder)))
        parts = (folder / run["folder"] for run in view.result.summary.get("runs", ()) if "folder" in run)
        views += [_read(part, part.name) for part in parts if (part / "result.json").exists()]
    return views


def _read(folder: Path, name: str) -> RunView:
    if not any((folder / file).is_file() for file in ("result.json", "run.json", "metrics.jsonl")):
        raise UsageError(f"{folder} is not a run's folder: it has no result.json or metrics.jsonl")
    rows = _thinned(folder / "metrics.jsonl")
    if (folder / "result.json").exists():
        result = read_result(folder)
        return RunView(name, result.verdict, result, rows)
    return RunView(name, UNFINISHED, described_result(folder, "run"), rows)


def _thinned(path: Path) -> list[Row]:
    """Evenly spaced rows and the last one, so that a long run needs no more memory than a short one."""
    rows: list[Row] = []
    stride, last = 1, None
    for index, last in enumerate(read_rows(path)):
        if index % stride == 0:
            rows.append(last)
        if len(rows) > _MOST_ROWS:
            rows, stride = rows[::2], stride * 2
    return rows if last is None or rows[-1] is last else [*rows, last]
