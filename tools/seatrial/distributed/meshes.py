# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The groups of ranks that a layout needs. Making them is a collective, so each is made once."""

import functools

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from seatrial.distributed.layout import Layout
from seatrial.distributed.runtime import world


def dense_mesh(layout: Layout) -> DeviceMesh:
    """Tensor parallelism is innermost, so that its traffic stays inside a host."""
    return _mesh(layout.replicas, layout.shards, layout.tp, "tp")


def expert_mesh(layout: Layout) -> DeviceMesh:
    """Neighbouring ranks share out the experts. Those that have the same experts shard them."""
    return _mesh(layout.replicas, layout.shards // layout.ep, layout.ep, "ep")


def context_group(layout: Layout) -> dist.ProcessGroup:
    """The ranks that have the stretches of one sequence, and the same part of each tensor."""
    return _strided_group(layout.cp, layout.tp)


@functools.cache
def _mesh(replicas: int, shards: int, inner: int, name: str) -> DeviceMesh:
    names = ("replicas", "shards", name)
    return init_device_mesh(world().device.type, (replicas, shards, inner), mesh_dim_names=names)


@functools.cache
def _strided_group(size: int, stride: int) -> dist.ProcessGroup:
    span = size * stride
    firsts = (start + offset for start in range(0, world().size, span) for offset in range(stride))
    own, _ = dist.new_subgroups_by_enumeration([list(range(first, first + span, stride)) for first in firsts])
    assert isinstance(own, dist.ProcessGroup)
    return own
