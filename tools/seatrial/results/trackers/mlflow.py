# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""MLflow: a local database, a server, or a SageMaker ARN."""

import contextlib
import importlib.metadata
import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from seatrial.base.files import exclusive
from seatrial.results.metrics import Row, numbers_in
from seatrial.results.result import FAIL, INTERRUPTED, PASS

DEFAULT_URI = "sqlite:///mlflow.db"

_STATUS = {PASS: "FINISHED", FAIL: "FAILED", INTERRUPTED: "KILLED"}
_DEFAULTS = {
    # The caller retries; MLflow's own back-off would take minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # Current MLflow refuses a `file:` store without this, and whoever names one means it.
    "MLFLOW_ALLOW_FILE_STORE": "true",
}


class MlflowTracker:
    name = "mlflow"

    def __init__(self, uri: str | None, experiment: str) -> None:
        self.location = self.url = uri or os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_URI
        self._experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME") or experiment
        self._run_id: str | None = None
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)

    def start(self, run_name: str, parameters: dict[str, Any], run_id: str | None) -> str:
        import mlflow
        from mlflow.entities import Param

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        mlflow.set_tracking_uri(self.location)  # SageMaker's signer reads its ARN from here.
        # Jobs that start at once would each lay out a new store's tables.
        database = re.fullmatch(r"sqlite:///([^?]+).*", self.location)
        with exclusive(Path(database[1])) if database else contextlib.nullcontext():
            self._client = client = mlflow.MlflowClient(self.location)
            self._run_id = self._run_id or run_id
            if self._run_id is None:
                self._run_id = str(client.create_run(self._experiment_id(), run_name=run_name).info.run_id)
        # A parameter cannot change, so a resumed job adds only the new ones.
        known = client.get_run(self._run_id).data.params
        new = [Param(key, str(value)) for key, value in parameters.items() if key not in known]
        client.log_batch(self._run_id, params=new)
        client.update_run(self._run_id, status="RUNNING")
        return self._run_id

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        if not self._client.get_experiment_by_name(self._experiment):
            try:
                return str(self._client.create_experiment(self._experiment))
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another job was quicker.
                    raise
        return str(self._client.get_experiment_by_name(self._experiment).experiment_id)

    def log(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, int(row["time"] * 1000), row["step"])
            for row in rows
            for name, value in numbers_in(row).items()
            if name not in ("step", "time")
        ]
        self._client.log_batch(str(self._run_id), metrics=metrics)

    def finish(self, verdict: str, model: Any) -> None:
        if model is not None:
            import mlflow.pytorch

            torch_version = importlib.metadata.version("torch").partition("+")[0]
            with tempfile.TemporaryDirectory() as scratch:
                mlflow.pytorch.save_model(
                    model,
                    f"{scratch}/model",
                    pip_requirements=[f"torch=={torch_version}"],
                    serialization_format="pickle",
                )
                self._client.log_artifacts(str(self._run_id), f"{scratch}/model", "model")
        self._client.set_terminated(str(self._run_id), _STATUS[verdict])
