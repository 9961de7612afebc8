# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Activations that wait in host memory for the backward pass."""

import functools
from collections.abc import Callable

import torch
from torch.distributed.tensor import DTensor

from seatrial.distributed.device import CPU

Fetch = Callable[[], torch.Tensor]


def offloaded_activations() -> torch.autograd.graph.saved_tensors_hooks:
    """torch's `save_on_cpu` cannot take the DTensors of tensor parallelism, and copies the weights too."""
    return torch.autograd.graph.saved_tensors_hooks(_put_away, lambda fetch: fetch())


def _put_away(tensor: torch.Tensor) -> Fetch:
    if isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
        return lambda: tensor
    if isinstance(tensor, DTensor):
        layout = {"shape": tensor.shape, "stride": tensor.stride(), "run_check": False}
        spread = functools.partial(DTensor.from_local, device_mesh=tensor.device_mesh, placements=tensor.placements)
        fetch = _put_away(tensor._local_tensor)
        return lambda: spread(fetch(), **layout)  # type: ignore[arg-type]
    # A copy that does not block goes to pinned memory, and its stream orders it before the copy back.
    return functools.partial(tensor.detach().to(CPU, non_blocking=True).to, tensor.device, non_blocking=True)
