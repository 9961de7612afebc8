# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""One optimizer step of a split model: the schedule, the global gradient norm, and fused AdamW."""

import argparse
import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from seatrial.distributed.fsdp import local_part
from seatrial.distributed.runtime import cpu_group
from seatrial.training.verdicts import nonfinite

DECAY_STYLES = ("constant", "linear", "cosine", "exponential", "plateau")


@dataclass(frozen=True)
class Schedule:
    lr: float
    min_lr: float
    style: str
    steps: int
    warmup: float

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Schedule":
        return cls(args.lr, args.min_lr, args.lr_decay_style, args.lr_decay_iters or args.max_steps, args.warmup)

    def at(self, step: int) -> float:
        warmup_steps = self.warmup * self.steps
        if step < warmup_steps:
            return self.lr * step / warmup_steps
        done = min(1.0, (step - warmup_steps) / max(self.steps - warmup_steps, 1))
        if self.style == "exponential":
            return self.lr * float((self.min_lr / self.lr) ** done) if self.lr else 0.0
        remaining = {
            "constant": 1.0,
            "linear": 1 - done,
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "plateau": min(1.0, 2 * (1 - done)),  # Level for half the way, then linear.
        }
        return self.min_lr + (self.lr - self.min_lr) * remaining[self.style]


class Updater:
    def __init__(self, model: torch.nn.Module, args: argparse.Namespace, uncounted: Collection[str] = ()) -> None:
        """`uncounted` names plain parameters whose gradient another rank adds to the norm."""
        self.schedule = Schedule.of(args)
        self._args = args
        named = list(model.named_parameters())
        self._parameters = [parameter for _, parameter in named]
        self._shares = torch.tensor([0 if name in uncounted else 1 / _copies(parameter) for name, parameter in named])
        # Matrices decay; the norms' gains do not.
        groups = [[parameter for parameter in self._parameters if parameter.dim() == dim] for dim in (2, 1)]
        self.optimizer = torch.optim.AdamW([{"params": group} for group in groups], fused=True)

    def measure(self, step: int, loss: torch.Tensor | None) -> tuple[float, float]:
        """A collective: the mean loss of the ranks that have one, and the gradient norm. NaN stops all ranks."""
        norms = torch.stack(torch._foreach_norm(self._gradients())).cpu().double()
        own = torch.tensor(
            [0.0 if loss is None else loss.item(), loss is not None, (norms**2 * self._shares).sum()],
            dtype=torch.float64,
        )
        rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(rows, own, cpu_group())
        losses, has_loss, squares = torch.stack(rows).T
        for what, values in (("the loss", losses), ("the gradient", squares)):
            if bad := (~values.isfinite()).nonzero().flatten().tolist():
                raise nonfinite(what, step, bad)
        return (losses.sum() / has_loss.sum()).item(), squares.sum().sqrt().item()

    def update(self, step: int, grad_norm: float) -> float:
        """Clip, step and clear the gradients. Returns the learning rate."""
        args, rate = self._args, self.schedule.at(step)
        if 0 < args.grad_clip < grad_norm:
            torch._foreach_mul_(self._gradients(), args.grad_clip / (grad_norm + 1e-6))
        # Set at every step, so that the flags also hold after loading a checkpoint.
        for group, decay in zip(self.optimizer.param_groups, (args.weight_decay, 0.0), strict=True):
            group.update(lr=rate, betas=(args.beta1, args.beta2), weight_decay=decay)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return rate

    @torch.no_grad()
    def _gradients(self) -> list[torch.Tensor]:
        return [local_part(parameter.grad) for parameter in self._parameters if parameter.grad is not None]


def _copies(parameter: torch.Tensor) -> int:
    if not isinstance(parameter, DTensor):
        return 1
    return math.prod(
        size for size, how in zip(parameter.device_mesh.shape, parameter.placements, strict=True) if how.is_replicate()
    )
