# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Numbers over all ranks, worked out on the device, so that the host does not wait for them."""

import math
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from seatrial.distributed.fsdp import local_part
from seatrial.distributed.runtime import world


def mean(value: torch.Tensor) -> torch.Tensor:
    total = value.detach().float() / world().size
    dist.all_reduce(total)
    return total


@torch.no_grad()
def clip_grad_norm_(model: torch.nn.Module, max_norm: float, uncounted: Collection[str] = ()) -> torch.Tensor:
    """For a model that is split over the ranks. Returns the norm from before, and with `max_norm` 0 only measures.

    torch's own cannot add up gradients that lie on several meshes, as experts' do, or in several pipeline stages.
    `uncounted` names plain parameters whose gradient another rank adds to the norm.
    """
    whole = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    gradients = list(map(local_part, whole.values()))
    weights = [0 if name in uncounted else _copies(each) ** -0.5 for name, each in whole.items()]
    squares = torch.stack(torch._foreach_mul(torch._foreach_norm(gradients), weights)).square().sum().to(world().device)
    dist.all_reduce(squares)
    norm = squares.sqrt()
    if max_norm:
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1).to(gradients[0].device))
    return norm


def _copies(tensor: torch.Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if placement.is_replicate())
