# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""An all-to-all that gradients flow back through, on any backend."""

from typing import Any

import torch
import torch.distributed as dist


def all_to_all(
    rows: torch.Tensor,
    group: dist.ProcessGroup,
    sent: list[int] | None = None,
    received: list[int] | None = None,
    gradient_scale: float = 1,
) -> torch.Tensor:
    """`sent` and `received` count the rows for each rank. Without them, the shares are equal."""
    arrived: torch.Tensor = _AllToAll.apply(rows, group, sent, received, gradient_scale)
    return arrived


def _exchange(rows: torch.Tensor, group: Any, sent: list[int] | None, received: list[int] | None) -> torch.Tensor:
    arrived = rows.new_empty((len(rows) if received is None else sum(received), *rows.shape[1:]))
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
    return arrived


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, group: Any, sent: list[int] | None, received: list[int] | None, scale: float
    ) -> torch.Tensor:
        ctx.way_back, ctx.scale = (group, received, sent), scale
        return _exchange(rows, group, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        returned = _exchange(gradient, *ctx.way_back)
        return returned if ctx.scale == 1 else returned * ctx.scale, None, None, None, None
