# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
import os
import signal

import pytest
from hypothesis import settings

from tests.support import NOWHERE

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")

# The tests may run inside a job, and must reach nothing but loopback.
for name in [
    name
    for name in os.environ
    if name.startswith(("SLURM", "PBS_", "PMI_", "MASTER_", "KUBERNETES_", "MLFLOW_", "WANDB_"))
]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_ENDPOINT=NOWHERE,
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    MLFLOW_DISABLE_TELEMETRY="true",
    OMP_NUM_THREADS="1",
    SEATRIAL_MNIST_MIRROR=NOWHERE,
    SLURM_CONF=os.devnull,  # Without one, an installed scontrol would ask the name server for its controller.
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
# seatrial leaves an ignored signal ignored, and the suite may have been started under nohup or with `&`.
for number, handler in {signal.SIGHUP: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}.items():
    signal.signal(number, handler)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Every rank would compile the package anew.


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEATRIAL_CACHE", str(tmp_path / "cache"))
