# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Those who watch a run from rank 0: trackers and the Prometheus exporter."""

import functools
import importlib.util
import threading
from pathlib import Path
from typing import Any

from seatrial.base.errors import UsageError, missing_extra
from seatrial.base.secrets import redact
from seatrial.results.folder import read_description, update_description
from seatrial.results.metrics import Row
from seatrial.results.result import Check
from seatrial.results.trackers.background import BackgroundTracker, Tracker
from seatrial.results.trackers.mlflow import MlflowTracker
from seatrial.results.trackers.tensorboard import TensorboardTracker
from seatrial.results.trackers.wandb import WandbTracker
from seatrial.training.options import RunOptions
from seatrial.training.vitals import Vitals


def require_observer_packages(options: RunOptions) -> None:
    if options.tracking_uri and not options.use_mlflow:
        raise UsageError("--tracking_uri says where MLflow logs, so it needs --use_mlflow too")
    needed = {
        ("mlflow", "mlflow"): options.use_mlflow,
        ("sagemaker_mlflow", "mlflow"): (options.tracking_uri or "").startswith("arn:"),
        ("tensorboard", "tensorboard"): bool(options.tensorboard_dir),
        ("wandb", "wandb"): options.use_wandb,
    }
    for (module, extra), wanted in needed.items():
        if wanted and importlib.util.find_spec(module) is None:
            raise missing_extra(module, extra)


class Observers:
    def __init__(
        self,
        options: RunOptions,
        config: dict[str, Any],
        folder: Path,
        hosts: list[str],
        vitals: Vitals | None,
        *,
        resumed: bool,
    ) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._exporter, self._vitals = None, vitals
        self._latest: Row = {}
        if options.metrics_port or options.metrics_textfile:
            from seatrial.results.prometheus import Exporter

            textfile = Path(options.metrics_textfile) if options.metrics_textfile else None
            self._exporter = Exporter(options.name, folder.resolve().name, hosts, options.metrics_port, textfile)
        trackers: list[Tracker] = (
            [MlflowTracker(options.tracking_uri, f"seatrial-{options.name}")] if options.use_mlflow else []
        )
        trackers += [WandbTracker(folder)] if options.use_wandb else []
        trackers += [TensorboardTracker(Path(options.tensorboard_dir))] if options.tensorboard_dir else []
        earlier = read_description(folder) if resumed else {}
        self._trackers = []
        for tracker in trackers:
            known = earlier.get(f"{tracker.name}_run", {})
            remember = functools.partial(self._remember, tracker)
            run_id = known.get("id") if known.get("location") == redact(tracker.location) else None
            self._trackers.append(BackgroundTracker(tracker, folder.resolve().name, config, run_id, remember))

    def record(self, row: Row) -> None:
        for tracker in self._trackers:
            tracker.record(row)
        if self._exporter:
            self._latest = self._latest | row if self._latest.get("step") == row["step"] else row
            self._exporter.record(self._latest, self._vitals.by_rank if self._vitals else {})

    def close(self, verdict: str, model: Any, *, hurry: bool, nonfinite: bool) -> list[Check]:
        if self._exporter:
            self._exporter.close(nonfinite=nonfinite)
        return [
            tracker.close(verdict, seconds=5) if hurry else tracker.close(verdict, model) for tracker in self._trackers
        ]

    def _remember(self, tracker: Tracker, run_id: str) -> None:
        with self._lock:
            update_description(
                self._folder, **{f"{tracker.name}_run": {"id": run_id, "location": redact(tracker.location)}}
            )
