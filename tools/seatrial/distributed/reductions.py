# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Numbers over all ranks, worked out on the device, so that the host does not wait for them."""

import math
import weakref
from collections.abc import Collection, Iterable

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from seatrial.distributed.fsdp import local_part
from seatrial.distributed.runtime import world

_FORGETFUL: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
"""The optimizers that drop their divisor after each step."""


def mean(value: torch.Tensor) -> torch.Tensor:
    total = value.detach().float() / world().size
    dist.all_reduce(total)
    return total


@torch.no_grad()
def clip_grad_norm_(
    model: torch.nn.Module, max_norm: float, uncounted: Collection[str] = (), optimizers: Iterable[Optimizer] = ()
) -> torch.Tensor:
    """For a model that is split over the ranks. Returns the norm from before, and with `max_norm` 0 only measures.

    torch's own cannot add up gradients that lie on several meshes, as experts' do, or in several pipeline stages.
    `uncounted` names plain parameters whose gradient another rank adds to the norm.
    Those of `optimizers` that are fused clip their own gradients in their next step, which saves a pass over them.
    """
    whole = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    gradients = list(map(local_part, whole.values()))
    weights = [0 if name in uncounted else _copies(each) ** -0.5 for name, each in whole.items()]
    squares = torch.stack(torch._foreach_mul(torch._foreach_norm(gradients), weights)).square().sum().to(world().device)
    dist.all_reduce(squares)
    norm = squares.sqrt()
    if max_norm:
        divisor = ((norm + 1e-6) / max_norm).clamp(min=1).to(gradients[0].device)
        fused = {id(each.grad) for optimizer in optimizers for each in _divided_in_next_step(optimizer, divisor)}
        if others := [local_part(each) for each in whole.values() if id(each) not in fused]:
            torch._foreach_mul_(others, 1 / divisor)
    return norm


def _divided_in_next_step(optimizer: Optimizer, divisor: torch.Tensor) -> list[torch.Tensor]:
    """The parameters for which it will be. torch's gradient scaler hands its scale over in the same way."""
    groups = optimizer.param_groups
    if not (isinstance(optimizer, torch.optim.Adam) and all(group["fused"] for group in groups)):
        return []
    vars(optimizer)["grad_scale"] = divisor.float()

    if optimizer not in _FORGETFUL:
        _FORGETFUL.add(optimizer)
        optimizer.register_step_post_hook(_forget_divisor)
    return [each for group in groups for each in group["params"]]


def _forget_divisor(optimizer: Optimizer, *_: object) -> None:
    vars(optimizer).pop("grad_scale", None)


def _copies(tensor: torch.Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if placement.is_replicate())
