# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""One rank's random generators: torch's, its device's, Python's and numpy's."""

import random
from typing import Any

import numpy as np
import torch

from seatrial.distributed.device import CPU
from seatrial.distributed.runtime import world

RandomState = dict[str, Any]


def random_state() -> RandomState:
    device = world().device
    state = {"python": random.getstate(), "numpy": np.random.get_state(), CPU.type: torch.get_rng_state()}
    return state if device == CPU else state | {device.type: torch.get_device_module(device).get_rng_state(device)}


def set_random_state(state: RandomState) -> None:
    device = world().device
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state[CPU.type])
    if device != CPU and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
