# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""PyTorch test cases and checks that prove a training cluster."""

import importlib
from typing import TYPE_CHECKING, Any

from seatrial.released import forward_old_paths

if TYPE_CHECKING:
    from seatrial import distributed
    from seatrial.distributed.runtime import get_torch_device_type, setup_torch, world
    from seatrial.training.checkpointer import Checkpointer
    from seatrial.training.history import History
    from seatrial.training.profiler import profile

__version__ = "0.1.0"
__all__ = [
    "Checkpointer",
    "History",
    "distributed",
    "get_torch_device_type",
    "profile",
    "setup_torch",
    "world",
]

_HOMES = {
    "Checkpointer": "training.checkpointer",
    "History": "training.history",
    "get_torch_device_type": "distributed.runtime",
    "profile": "training.profiler",
    "setup_torch": "distributed.runtime",
    "world": "distributed.runtime",
}

forward_old_paths()


def __getattr__(name: str) -> Any:
    # Lazy, so that a login node renders and launches without importing torch.
    if name == "distributed":
        return importlib.import_module("seatrial.distributed")
    if name in _HOMES:
        return getattr(importlib.import_module(f"seatrial.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'seatrial' has no attribute {name!r}")
