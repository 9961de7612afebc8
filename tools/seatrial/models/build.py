# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""From a shape to a model of any family: whole in one process, or sharded."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Shard

from seatrial.distributed.device import CPU
from seatrial.distributed.fsdp import local_part, sharder
from seatrial.distributed.layout import Layout
from seatrial.distributed.meshes import dense_mesh, expert_mesh
from seatrial.distributed.recompute import recompute
from seatrial.distributed.runtime import world
from seatrial.models.families import family_of
from seatrial.models.family import Model, Parts
from seatrial.models.float8 import Float8, multiply_in_float8
from seatrial.spec.preset import Recompute, Shape


def empty_model(shape: Shape) -> Model:
    with torch.device("meta"):
        return family_of(shape).build(shape)


def initialise(model: Model, seed: int, device: torch.device, deviation: float | None = None) -> None:
    family_of(model.shape).initialise(model, seed, device, deviation)


def plain_model(shape: Shape, seed: int, device: torch.device) -> Model:
    """The whole model in this process, with the weights that any split of it starts from."""
    model = _allocate(empty_model(shape), device, device)
    initialise(model, seed, device)
    return model


def sharded_model(
    shape: Shape,
    layout: Layout,
    *,
    bf16: bool = False,
    fp8: Float8 = False,
    activation_checkpointing: Recompute = False,
    cpu_offload: bool = False,
    compile_blocks: bool = False,
) -> Model:
    """Built on the meta device and sharded there, so no rank ever holds it whole. Its weights are not set yet."""
    family, model = family_of(shape), empty_model(shape)
    parts = family.parts(model)
    if fp8:
        multiply_in_float8(parts.blocks, fp8)
    for flag, split in family.splits.items():
        if getattr(layout, flag) > 1:
            split.apply(model, layout)
    for module in parts.recomputed_selectively if activation_checkpointing == "selective" else parts.blocks:
        recompute(module, activation_checkpointing)
    for module in parts.compiled if compile_blocks else ():
        module.forward = torch.compile(module.forward)
    _shard(model, parts, layout, functools.partial(sharder, bf16=bf16, cpu_offload=cpu_offload))
    return _allocate(model, CPU if cpu_offload else world().device, world().device)


def _shard(model: Model, parts: Parts, layout: Layout, over: Callable[..., Callable[..., Any]]) -> None:
    shard = over(dense_mesh(layout))
    if parts.embedding:  # Its gradient does not depend on its weight.
        shard(parts.embedding).set_unshard_in_backward(False)
    cut = functools.partial(_even_cut, shards=layout.shards // layout.ep)
    apart = parts.experts if layout.ep > 1 else {}
    for experts in apart.values():
        over(expert_mesh(layout))(experts, shard_placement_fn=cut)
    blocks = [shard(block, shard_placement_fn=cut if parts.experts else None) for block in parts.blocks]
    # On its own, the head is gathered while the last block computes, and reduced during the backward pass.
    head = shard(parts.head, reshard_after_forward=False) if parts.head else None
    shard(model)
    # FSDP gathers ahead only while the host runs ahead of the device, and routing makes the host wait.
    for block, following in zip(blocks, [*blocks[1:], head], strict=True) if parts.experts else ():
        block.set_modules_to_forward_prefetch([each for each in (apart.get(block), following) if each])


def _even_cut(parameter: nn.Parameter, shards: int) -> Shard:
    """Cut by experts, a stack of 8 on 32 ranks would be padded to four times its size."""
    size = local_part(parameter).shape
    return Shard(1 if len(size) == 3 and size[0] % shards and size[1] % shards == 0 else 0)


def _allocate(model: Model, home: torch.device, device: torch.device) -> Model:
    model.to_empty(device=home)
    for module in model.modules():  # FSDP brings offloaded parameters to the device, and no buffers.
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    if restore := family_of(model.shape).restore:
        restore(model)
    return model
