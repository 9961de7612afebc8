# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The run's folder: its name, and `run.json`, which describes a run from its start."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seatrial.base.errors import UsageError
from seatrial.base.files import write_atomically, write_failure
from seatrial.base.secrets import redact_all
from seatrial.results.result import FORMAT, PASS, Result, read_result, read_versioned


def new_run_id(job_id: str | None) -> str:
    return job_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def default_folder(case: str, run_id: str, config: dict[str, Any] | None = None) -> Path:
    """A requeued job gets its folder back. Another run in the same allocation gets the next one."""
    ours = redact_all(config)
    unfinished = (folder for folder in _candidates(case, run_id) if earlier_verdict(folder) != PASS)
    return next(folder for folder in unfinished if read_description(folder).get("config", ours) == ours)


def unused_folder(case: str, run_id: str) -> Path:
    return next(folder for folder in _candidates(case, run_id) if not os.path.exists(folder))


def _candidates(case: str, run_id: str) -> Iterator[Path]:
    return (Path("runs") / (f"{case}-{run_id}" + f"-{number}" * (number > 1)) for number in itertools.count(1))


def earlier_verdict(folder: Path) -> str | None:
    with contextlib.suppress(UsageError):
        return read_result(folder / "result.json").verdict
    return None


def set_result_aside(folder: Path) -> None:
    """An old verdict must not stand for a new run, nor be lost."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            (folder / "result.json").replace(folder / "result.previous.json")
    except OSError as error:
        raise write_failure(folder, error) from None


def read_description(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / "run.json") if os.path.exists(folder / "run.json") else {}


def described_result(folder: Path, case: str) -> Result:
    """For a run that has no verdict: what it said of itself at its start."""
    described = read_description(folder)
    return Result(
        described.get("case", case), **{key: described.get(key, {}) for key in ("config", "versions", "topology")}
    )


def update_description(folder: Path, **entries: Any) -> None:
    body = read_description(folder) | redact_all(entries) | {"format": FORMAT}
    write_atomically(folder / "run.json", json.dumps(body, indent=1) + "\n")
