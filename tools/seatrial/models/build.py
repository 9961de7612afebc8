# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""From a shape to a model of any family: whole in one process, or sharded."""

import functools
import itertools

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import Shard

from seatrial.distributed.device import CPU
from seatrial.distributed.fsdp import Units, local_part, wrap_model_for_fsdp
from seatrial.distributed.layout import Layout
from seatrial.distributed.meshes import dense_mesh, expert_mesh
from seatrial.distributed.recompute import recompute
from seatrial.distributed.runtime import first_found, reduced, watchdog, world
from seatrial.models.families import family_of
from seatrial.models.family import Model
from seatrial.models.float8 import Float8, multiply_in_float8
from seatrial.spec.preset import Recompute, Shape


def empty_model(shape: Shape) -> Model:
    """On the meta device, where it takes no memory. Sharded there, it is never whole on any rank."""
    with torch.device("meta"):
        return family_of(shape).build(shape)


def initialise(model: Model, seed: int, device: torch.device, deviation: float | None = None) -> None:
    family_of(model.shape).initialise(model, seed, device, deviation)


def plain_model(shape: Shape, seed: int, device: torch.device) -> Model:
    """The whole model in this process, with the weights that any split of it starts from."""
    model = _allocate(empty_model(shape), device, device)
    initialise(model, seed, device)
    return model


def sharded_model(shape: Shape, layout: Layout, *, bf16: bool = False, compile_blocks: bool = False) -> Model:
    """For the checks: the FSDP case's steps, with the public `wrap_model_for_fsdp`. Its weights are not set yet."""
    model = empty_model(shape)
    parallelise(model, layout, dense_mesh(layout), compile_blocks=compile_blocks)
    units = fsdp_units(model, layout)
    wrap_model_for_fsdp(
        model, sharding_strategy="hybrid", shard_size=layout.shards, tp=layout.tp, blocks=units, bf16=bf16
    )
    return materialise(model)


def parallelise(
    model: Model,
    layout: Layout,
    mesh: DeviceMesh,
    *,
    fp8: Float8 = False,
    activation_checkpointing: Recompute = False,
    compile_blocks: bool = False,
) -> None:
    """All that comes before FSDP. `mesh` has a dimension named "tp"."""
    family = family_of(model.shape)
    parts = family.parts(model)
    if fp8:
        multiply_in_float8(parts.blocks, fp8)
    for flag, split in family.splits.items():
        if getattr(layout, flag) > 1:
            split.apply(model, layout, mesh)
    for module in parts.recomputed_selectively if activation_checkpointing == "selective" else parts.blocks:
        recompute(module, activation_checkpointing)
    for module in parts.compiled if compile_blocks else ():
        module.forward = torch.compile(module.forward)
    # A CPU's loss works within its cache already.
    model.compiles_loss = compile_blocks and mesh.device_type != CPU.type


def why_not_compiled() -> str | None:
    """A collective. A host without Triton or a C compiler still trains, and is not a bad host."""
    cause = None
    try:
        with watchdog().busy():
            torch.compile(lambda values: values.sin() + 1)(torch.ones(8, device=world().device))
    except Exception as error:  # The compiler raises many kinds.
        cause = f"torch.compile fails for {world().name(world().rank)}: {' '.join(str(error).split())[:200]}"
    return reduced(first_found, cause)


def fsdp_units(model: Model, layout: Layout) -> Units:
    """The embedding, any experts that have a mesh of their own, the blocks and the head."""
    parts = family_of(model.shape).parts(model)
    units: Units = {parts.embedding: {}} if parts.embedding else {}
    cut = {"shard_placement_fn": functools.partial(_even_cut, shards=layout.shards // layout.ep)}
    if layout.ep > 1:
        mesh = expert_mesh(layout)
        mesh = mesh["replicas", "shards"] if layout.replicas > 1 else mesh["shards"]
        units |= {experts: cut | {"mesh": mesh} for experts in parts.experts.values()}
    units |= {block: cut if parts.experts else {} for block in parts.blocks}
    # On its own, the head is gathered while the last block computes, and reduced during the backward pass.
    return units | ({parts.head: {"reshard_after_forward": False}} if parts.head else {})


def materialise(model: Model, *, cpu_offload: bool = False) -> Model:
    """After `fully_shard`: give this rank's shards memory, and tell FSDP what to gather when."""
    parts = family_of(model.shape).parts(model)
    if isinstance(parts.embedding, FSDPModule):  # Its gradient does not depend on its weight.
        parts.embedding.set_unshard_in_backward(False)
    # FSDP gathers ahead only while the host runs ahead of the device, and routing may make the host wait.
    for block, following in itertools.pairwise([*parts.blocks, parts.head]) if parts.experts else ():
        if isinstance(block, FSDPModule):
            ahead = (parts.experts[block], following)
            block.set_modules_to_forward_prefetch([each for each in ahead if isinstance(each, FSDPModule)])
    return _allocate(model, CPU if cpu_offload else world().device, world().device)


def _even_cut(parameter: nn.Parameter, shards: int) -> Shard:
    """Cut by experts, a stack of 8 on 32 ranks would be padded to four times its size."""
    size = local_part(parameter).shape
    return Shard(1 if len(size) == 3 and size[0] % shards and size[1] % shards == 0 else 0)


def _allocate(model: Model, home: torch.device, device: torch.device) -> Model:
    if any(each.is_meta for each in model.parameters()):  # A model of the user's own has its values already.
        model.to_empty(device=home)
    for module in model.modules():  # FSDP brings offloaded parameters to the device, and no buffers.
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    if restore := family_of(model.shape).restore:
        restore(model)
    return model
