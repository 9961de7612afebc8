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
        values = (args.lr, args.min_lr, args.lr_decay_style, args.lr_decay_iters or args.max_steps, args.warmup)
        plateau = getattr(args, "plateau", None) if args.lr_decay_style == "plateau" else None
        return cls(*values) if plateau is None else _StatedPlateau(*values, plateau)

    @property
    def level_share(self) -> float:
        """Of the way from the warm-up to the end, for the plateau."""
        return 0.5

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
            "plateau": 1.0 if done <= self.level_share else (1 - done) / (1 - self.level_share),
        }
        return self.min_lr + (self.lr - self.min_lr) * remaining[self.style]


@dataclass(frozen=True)
class _StatedPlateau(Schedule):
    """A class of its own, since checkpoints record a schedule's fields and earlier ones lack this."""

    plateau: float

    @property
    def level_share(self) -> float:
        return self.plateau * self.steps / max(self.steps - self.warmup * self.steps, 1)


@dataclass(frozen=True)
class Update:
    """The tensors are on the device, alike on all ranks, and not read yet."""

    loss: torch.Tensor
    grad_norm: torch.Tensor
    lr: float


class Updater:
    def __init__(self, model: torch.nn.Module, args: argparse.Namespace, uncounted: Collection[str] = ()) -> None:
        """`uncounted` names plain parameters whose gradient another rank adds to the norm."""
        self.schedule = Schedule.of(args)
        self._args = args
        self._shares = {each: 0 if name in uncounted else 1 / _copies(each) for name, each in model.named_parameters()}
        self._is_sharded = any(isinstance(each, DTensor) for each in self._shares)
        # Matrices and stacks of them decay; gains and biases do not. A fused step takes the tensors of one mesh.
        groups: dict[tuple[bool, object], list[torch.Tensor]] = {}
        for parameter in sorted(self._shares, key=lambda each: each.dim() < 2):
            groups.setdefault((parameter.dim() >= 2, getattr(parameter, "device_mesh", None)), []).append(parameter)
        self._decays = [decays for decays, _ in groups]
        self.optimizer = torch.optim.AdamW([{"params": group} for group in groups.values()], fused=True)

    @torch.no_grad()
    def step(self, step: int, loss: torch.Tensor) -> Update:
        """A collective on the device, for which the host does not wait: clip, step and clear the gradients."""
        totals = torch.stack([loss.float() / dist.get_world_size(), self._own_squares().to(loss.device)])
        dist.all_reduce(totals)
        grad_norm, gradients = totals[1].sqrt(), self._gradients()
        if self._args.grad_clip:
            scale = (self._args.grad_clip / (grad_norm + 1e-6)).clamp(max=1)
            torch._foreach_mul_(gradients, scale.to(gradients[0].device))
        return Update(totals[0], grad_norm, self._step(step))

    def measure(self, step: int, loss: torch.Tensor | None) -> tuple[float, float]:
        """With `update`, a step for a loop that needs the numbers at once.

        A collective: the mean loss of the ranks that have one, and the gradient norm. NaN stops all ranks.
        """
        numbers = [0.0 if loss is None else loss.item(), loss is not None, self._own_squares().item()]
        own = torch.tensor(numbers, dtype=torch.float64)
        rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(rows, own, cpu_group())
        losses, has_loss, squares = torch.stack(rows).T
        # A shard of a gradient is a sum over all ranks, so a NaN in it says nothing of the rank that holds it.
        telling = squares.sum().expand_as(squares) if self._is_sharded else squares
        for what, values in (("the loss", losses), ("the gradient", telling)):
            if bad := (~values.isfinite()).nonzero().flatten().tolist():
                raise nonfinite(what, step, bad)
        return (losses.sum() / has_loss.sum()).item(), squares.sum().sqrt().item()

    def update(self, step: int, grad_norm: float) -> float:
        """Clip, step and clear the gradients. Returns the learning rate."""
        if 0 < self._args.grad_clip < grad_norm:
            torch._foreach_mul_(self._gradients(), self._args.grad_clip / (grad_norm + 1e-6))
        return self._step(step)

    def _step(self, step: int) -> float:
        args, rate = self._args, self.schedule.at(step)
        # Set at every step, so that the flags also hold after loading a checkpoint.
        for group, decays in zip(self.optimizer.param_groups, self._decays, strict=True):
            group.update(lr=rate, betas=(args.beta1, args.beta2), weight_decay=args.weight_decay if decays else 0.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return rate

    def _own_squares(self) -> torch.Tensor:
        """This rank's part of the gradient's squared norm."""
        shares = [share for parameter, share in self._shares.items() if parameter.grad is not None]
        norms = torch._foreach_mul(torch._foreach_norm(self._gradients()), [share**0.5 for share in shares])
        return torch.stack(norms).square().sum()

    @torch.no_grad()
    def _gradients(self) -> list[torch.Tensor]:
        return [local_part(parameter.grad) for parameter in self._shares if parameter.grad is not None]


def _copies(parameter: torch.Tensor) -> int:
    if not isinstance(parameter, DTensor):
        return 1
    return math.prod(
        size for size, how in zip(parameter.device_mesh.shape, parameter.placements, strict=True) if how.is_replicate()
    )
