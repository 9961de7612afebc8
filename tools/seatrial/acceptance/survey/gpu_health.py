# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What the vendor's own tool says about the GPUs."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

from seatrial.results.result import FAIL, WARN

Problems = Iterator[tuple[str, str]]
_SLOWDOWNS = ("hw_slowdown", "hw_thermal_slowdown", "sw_thermal_slowdown")
# "throttle" is the older spelling, which new drivers keep as an alias.
_NVIDIA_FIELDS = [
    "index",
    "driver_version",
    "ecc.errors.uncorrected.volatile.total",
    *(f"clocks_throttle_reasons.{name}" for name in _SLOWDOWNS),
]


def gpu_health(seconds: float) -> dict[str, Any] | None:
    """None where no vendor's tool is installed."""
    tool = next(filter(shutil.which, ("nvidia-smi", "amd-smi", "xpu-smi")), None)
    if tool is None:
        return None

    def ask(*words: str, check: bool = True) -> str:
        return subprocess.run([tool, *words], capture_output=True, text=True, timeout=seconds, check=check).stdout

    driver = None
    try:
        if tool == "nvidia-smi":
            rows = [
                line.split(", ")
                for line in ask(f"--query-gpu={','.join(_NVIDIA_FIELDS)}", "--format=csv,noheader").splitlines()
            ]
            driver = rows[0][1]
            problems = [*_nvidia(rows), *_nvlink(ask("nvlink", "--status", check=False))]
        elif tool == "amd-smi":
            problems = list(_amd(json.loads(ask("metric", "--ecc", "--json"))))
        else:
            problems = list(_intel(json.loads(ask("health", "-l", "-j", check=False))))
    except (subprocess.SubprocessError, OSError, ValueError, LookupError, TypeError) as error:
        said = str(getattr(error, "stdout", None) or error).strip().partition("\n")[0][:200]
        problems = [(WARN, f"{tool} gave no usable answer ({said}). If this host has GPUs, reload their driver.")]
    return {"tool": tool, "driver": driver, "problems": problems}


def _nvidia(rows: list[list[str]]) -> Problems:
    for index, _, errors, *states in rows:
        if errors.isdecimal() and int(errors):
            yield (
                FAIL,
                f"GPU {index} has {errors} uncorrected ECC errors. Drain the host, and reset or replace the GPU.",
            )
        if reasons := [name for name, state in zip(_SLOWDOWNS, states, strict=True) if state.strip() == "Active"]:
            yield WARN, f"GPU {index} is throttled ({', '.join(reasons)}). Check its cooling and power."


def _nvlink(text: str) -> Problems:
    for gpu, body in re.findall(r"GPU (\d+):(.*?)(?=^GPU \d+:|\Z)", text, re.DOTALL | re.MULTILINE):
        # A card with no bridge has only inactive links, and that is no fault.
        if (down := re.findall(r"Link (\d+): <inactive>", body)) and "GB/s" in body:
            yield WARN, f"GPU {gpu} has the inactive NVLinks {', '.join(down)}. Reset the GPU, or have it reseated."


def _amd(answer: Any) -> Problems:
    for gpu in answer["gpu_data"] if isinstance(answer, dict) else answer:
        errors = gpu["ecc"]["total_uncorrectable_count"]
        if isinstance(errors, int) and errors:
            yield (
                FAIL,
                (
                    f"GPU {gpu['gpu']} has {errors} uncorrectable ECC errors. Drain the host, and reset or replace the"
                    " GPU."
                ),
            )


def _intel(answer: Any) -> Problems:
    for gpu in answer["device_list"]:
        for part, health in gpu.items():
            state = str(health.get("status")).lower() if isinstance(health, dict) else ""
            if state in ("warning", "degraded", "critical", "replace"):
                status = WARN if state in ("warning", "degraded") else FAIL
                yield (
                    status,
                    f"GPU {gpu.get('device_id')} has {part} {state}. Drain the host, and see `xpu-smi health`.",
                )
