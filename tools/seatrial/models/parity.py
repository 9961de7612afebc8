# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Comparing a split model's loss and gradients with those of one plain process."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from seatrial.distributed.device import CPU
from seatrial.distributed.fsdp import whole


def tolerance(device: torch.device) -> float:
    """The relative error that fp32 allows when the same sums are done in another order.

    On CPUs the splits measure below 2e-6. Accelerators also pick kernels by shape and add atomically,
    so they get ten times the margin. A lost or doubled contribution is an error of 0.1 or more.
    """
    return 1e-4 if device == CPU else 1e-3


def relative_error(value: torch.Tensor, expected: torch.Tensor) -> float:
    """Infinite where `value` is NaN, so that it fails every comparison."""
    error = (
        value.detach().cpu().double() - expected.detach().cpu().double()
    ).norm() / expected.detach().cpu().double().norm().clamp_min(1e-30)
    return error.item() if error.isfinite() else float("inf")


def plain_loss(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    """With all the logits and torch's own loss, so that the reference shares no short cut."""
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def gradients_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A collective, for a sharded model. A missing gradient counts as zero."""
    return {
        name: whole(each.grad if each.grad is not None else torch.zeros_like(each))
        for name, each in model.named_parameters()
    }


def worst_gradient(gradients: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> tuple[float, str]:
    return max((relative_error(gradient, expected[name]), name) for name, gradient in gradients.items())
