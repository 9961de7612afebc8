# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What a host's software and settings are, so that a report can say what changed between two runs."""

import os
import platform
from collections.abc import Iterable

from seatrial.base.console import some
from seatrial.base.secrets import redact_all
from seatrial.cluster import ports
from seatrial.cluster.nccl import nccl_settings

_DRIVERS = ("nvidia", "amdgpu", "i915", "xe")
_VARIABLES = ("RCCL_", "CCL_", "FI_", "OFI_", "UCX_", "GLOO_", "TORCH_NCCL_", "PYTORCH_", "OMP_", "SEATRIAL_SITE")


def read_environment() -> dict[str, str]:
    drivers = {name: ports.read(ports.SYS / "module" / name / "version") for name in _DRIVERS}
    software = {
        "driver": ", ".join(f"{name} {version}" for name, version in drivers.items() if version),
        "kernel": platform.release(),
    }
    variables = nccl_settings() | {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    settings: dict[str, str] = redact_all(dict(sorted(variables.items())))
    return {name: value for name, value in software.items() if value} | settings


def merged(environments: Iterable[dict[str, str]]) -> dict[str, str]:
    """Of several hosts. Where they differ, as halfway through an upgrade, it lists each value."""
    distinct = [dict(each) for each in dict.fromkeys(tuple(each.items()) for each in environments)]
    names = dict.fromkeys(name for each in distinct for name in each)
    return {name: some(sorted({each.get(name, "unset") for each in distinct}), 4) for name in names}
