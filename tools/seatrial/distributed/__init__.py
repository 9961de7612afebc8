# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Devices, process groups and the ways to spread a model over them."""

from typing import TYPE_CHECKING, Any

from seatrial.distributed.ddp import wrap_model_for_ddp
from seatrial.distributed.runtime import World, gather, get_torch_device_type, setup_torch, world

if TYPE_CHECKING:
    from seatrial.distributed.fsdp import wrap_model_for_fsdp

__all__ = [
    "World",
    "gather",
    "get_torch_device_type",
    "setup_torch",
    "world",
    "wrap_model_for_ddp",
    "wrap_model_for_fsdp",
]


def __getattr__(name: str) -> Any:
    # FSDP takes about a second to import, which a DDP job need not pay.
    if name == "wrap_model_for_fsdp":
        from seatrial.distributed.fsdp import wrap_model_for_fsdp

        return wrap_model_for_fsdp
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
