# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Reading run folders, finished or not."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.errors import UsageError
from seatrial.results.folder import described_result
from seatrial.results.metrics import read_rows
from seatrial.results.report.digest import Digest
from seatrial.results.result import Result, read_result

UNFINISHED = "UNFINISHED"
_OF_EVERY_ROW = (
    *("step", "epoch", "time", "mfu", "peak_memory_bytes", "ranks"),
    *(f"{phase}_seconds" for phase in ("step", "data", "compute", "checkpoint")),
)
_FIRST = ("loss", "tokens_per_second", "samples_per_second")
_MOST_CURVES = 24
MOST_NAMED_RUNS = 8
"""More are shown by date."""


@dataclass(frozen=True)
class RunView:
    name: str
    verdict: str
    result: Result
    digest: Digest
    folder: Path

    def curve(self, metric: str) -> tuple[list[float], list[float]]:
        points = self.digest.series[metric].points() if metric in self.digest.series else []
        return [step for step, _ in points], [value for _, value in points]

    def worth_plotting(self, metric: str) -> bool:
        """Samples and tokens a second have the same shape, so a run shows only one."""
        is_doubled = metric == "samples_per_second" and "tokens_per_second" in self.digest.series
        return metric in self.digest.series and not is_doubled

    def own_metrics(self) -> list[str]:
        """What the script logged, without the spread over the ranks and what every row has."""
        logged = self.digest.series
        spread = {f"{name}_{end}" for name in logged for end in ("min", "max")}
        return [name for name in logged if name not in spread and name not in _OF_EVERY_ROW]

    def median(self, metric: str) -> float | None:
        return self.digest.series[metric].median() if metric in self.digest.series else None

    def data(self, key: str) -> dict[str, Any] | None:
        return next((check.data for check in self.result.checks if key in check.data), None)


def curves_of(runs: list[RunView]) -> list[str]:
    """The metrics to plot, in order."""
    names = dict.fromkeys([*_FIRST, *(name for run in runs for name in run.own_metrics())])
    return [name for name in names if any(run.worth_plotting(name) for run in runs)][:_MOST_CURVES]


def read_runs(folders: list[Path]) -> list[RunView]:
    names = [folder.resolve().name for folder in folders]
    named = zip(folders, names, strict=True)
    return [_read(folder, name if names.count(name) == 1 else str(folder)) for folder, name in named]


def _read(folder: Path, name: str) -> RunView:
    if not any((folder / file).is_file() for file in ("result.json", "run.json", "metrics.jsonl")):
        raise UsageError(f"{folder} is not a run's folder: it has no result.json or metrics.jsonl")
    digest = Digest(read_rows(folder / "metrics.jsonl"))
    if (folder / "result.json").exists():
        result = read_result(folder)
        return RunView(name, result.verdict, result, digest, folder)
    return RunView(name, UNFINISHED, described_result(folder, "run"), digest, folder)
