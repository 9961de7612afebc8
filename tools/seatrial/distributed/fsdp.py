# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""FSDP2, with hybrid sharding and tensor parallelism, on any device."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from seatrial.base.errors import UsageError
from seatrial.distributed.device import CPU
from seatrial.distributed.layout import choose_layout
from seatrial.distributed.meshes import dense_mesh
from seatrial.distributed.recompute import recompute
from seatrial.distributed.runtime import setup_torch, world
from seatrial.spec.preset import Recompute

Model = TypeVar("Model", bound=nn.Module)
Units = dict[nn.Module, dict[str, Any]]
"""The modules that FSDP gathers one at a time, inner ones first, each with its own options for `fully_shard`."""


def wrap_model_for_fsdp(
    model: Model,
    *,
    sharding_strategy: str = "full",
    shard_size: int | None = None,
    tp: int = 1,
    tp_plan: dict[str, ParallelStyle] | None = None,
    blocks: Iterable[nn.Module] | Units | None = None,
    bf16: bool = False,
    activation_checkpointing: Recompute = False,
    cpu_offload: bool = False,
    compile_blocks: bool = False,
) -> Model:
    """Shard `model` in place. It may be on the meta device; make its optimizer afterwards.

    `blocks` are gathered one at a time; by default, the members of its outermost module lists. In a dict, each has
    options of its own for `fully_shard`.
    `tp_plan` is a plan for torch's `parallelize_module`. Each `tp` neighbouring ranks must get the same data.
    """
    setup_torch()
    here = world()
    layout = choose_layout(here.size, here.local_size, strategy=sharding_strategy, shard_size=shard_size, tp=tp)
    mesh = dense_mesh(layout)
    if tp > 1 and tp_plan:
        parallelize_module(model, mesh["tp"], tp_plan)
    elif tp > 1 and not any(isinstance(each, DTensor) for each in model.parameters()):
        raise UsageError(f"tp={tp} needs a tp_plan that says how each layer is split")
    options: dict[str, Any] = {
        "mesh": mesh["replicas", "shards"] if layout.replicas > 1 else mesh["shards"],
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32) if bf16 else MixedPrecisionPolicy(),
        "offload_policy": CPUOffloadPolicy() if cpu_offload and here.device != CPU else OffloadPolicy(),
    }
    blocks = listed_modules(model) if blocks is None else blocks
    units: Units = blocks if isinstance(blocks, dict) else {block: {} for block in blocks}
    for block, own_options in units.items():
        recompute(block, activation_checkpointing)
        if compile_blocks:
            block.forward = torch.compile(block.forward)
        fully_shard(block, **options | own_options)
    fully_shard(model, **options)
    return model


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A collective, if `tensor` is sharded."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    # Offloaded shards lie on the CPU, while their mesh communicates on the accelerator.
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined, no-any-return]


def listed_modules(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from [child] if any(True for _ in child.parameters()) else []
        else:
            yield from listed_modules(child)
