# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Stand-ins for an accelerator and for NVML. docs/testing.md says what they prove."""

import json
import os
from pathlib import Path

HERE = Path(__file__).parent
IN_A_FORKED_RANK = f"import sys; sys.path.append({str(HERE)!r}); import sim_device; sim_device.install()\n"


def with_devices(count, **more):
    """The environment of a process, and of all that it starts, that has `count` simulated devices."""
    return {"PYTHONPATH": HERE, "SIM_DEVICES": count} | more


def with_nvml(gpus, name="nvml.json"):
    """`gpus` has what differs from a healthy one, for each. A second call changes them under running processes."""
    Path(f"{name}.new").write_text(json.dumps(gpus))
    os.replace(f"{name}.new", name)
    return {"PYTHONPATH": HERE, "SIM_NVML": Path(name).resolve()}
