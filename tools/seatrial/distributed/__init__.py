# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Devices, process groups and the ways to spread a model over them."""

import importlib
from typing import TYPE_CHECKING, Any

from seatrial.distributed.ddp import wrap_model_for_ddp
from seatrial.distributed.runtime import World, gather, get_torch_device_type, setup_torch, world

if TYPE_CHECKING:
    from seatrial.distributed.fsdp import wrap_model_for_fsdp
    from seatrial.distributed.reductions import clip_grad_norm_, mean

__all__ = [
    "World",
    "clip_grad_norm_",
    "gather",
    "get_torch_device_type",
    "mean",
    "setup_torch",
    "world",
    "wrap_model_for_ddp",
    "wrap_model_for_fsdp",
]


def __getattr__(name: str) -> Any:
    # FSDP takes about a second to import, which a DDP job need not pay.
    if module := {"wrap_model_for_fsdp": "fsdp", "clip_grad_norm_": "reductions", "mean": "reductions"}.get(name):
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
