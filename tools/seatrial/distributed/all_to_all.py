# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""torch's differentiable all-to-all, with a factor for the gradient."""

import torch
import torch.distributed as dist

# The one in torch.distributed.nn is deprecated in favour of this.
from torch.distributed._functional_collectives import all_to_all_single_autograd


def all_to_all(
    rows: torch.Tensor,
    group: dist.ProcessGroup,
    sent: list[int] | None = None,
    received: list[int] | None = None,
    gradient_scale: float = 1,
) -> torch.Tensor:
    """`sent` and `received` count the rows for each rank. Without them, the shares are equal."""
    arrived: torch.Tensor = all_to_all_single_autograd(rows.contiguous(), received, sent, group)
    if gradient_scale != 1 and arrived.requires_grad:
        arrived.register_hook(lambda gradient: gradient * gradient_scale)
    return arrived
