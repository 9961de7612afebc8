# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The output layer and its cross-entropy, a chunk of tokens at a time.

All the logits of one Llama 3 sequence are 4 GiB in fp32, and the usual loss keeps several copies.
Here each chunk's gradient is worked out at once, and its logits are dropped.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate

from seatrial.models.matmul import product, weight_gradient

_LOGITS_ON_CPU, _LOGITS_ON_ACCELERATOR = 1 << 23, 1 << 28
_ROW_MULTIPLE = 128


def chunk_rows(vocabulary: int, on_cpu: bool) -> int:
    fitting = (_LOGITS_ON_CPU if on_cpu else _LOGITS_ON_ACCELERATOR) // vocabulary
    return max(1, fitting // _ROW_MULTIPLE) * _ROW_MULTIPLE


def chunked_cross_entropy(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """`cross_entropy(linear(hidden, weight), targets)`. `weight` may be split by vocabulary over a mesh."""
    group = None
    if isinstance(weight, DTensor):
        mesh, group = weight.device_mesh, weight.device_mesh.get_group()
        spread = (
            hidden if isinstance(hidden, DTensor) else DTensor.from_local(hidden, mesh, [Replicate()], run_check=False)
        )
        # Each rank's words contribute a part of the gradient.
        hidden = spread.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        weight = weight.to_local()
    loss: torch.Tensor = _Loss.apply(hidden.flatten(0, -2), weight, targets.flatten(), group, torch.is_grad_enabled())
    return loss


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, group: Any, learning: bool
    ) -> torch.Tensor:
        words, count = len(weight), len(hidden)
        targets = targets[:, None] - (dist.get_rank(group) * words if group else 0)
        is_ours = (targets >= 0) & (targets < words)
        targets = targets.clamp(0, words - 1)
        total = hidden.new_zeros((), dtype=torch.float32)
        of_hidden, of_weight = torch.empty_like(hidden), None
        rows = chunk_rows(words, hidden.is_cpu)
        for start in range(0, count, rows):
            chunk = slice(start, start + rows)
            scores = product(hidden[chunk], weight.T).float()
            largest = scores.amax(1, keepdim=True)
            if group:
                dist.all_reduce(largest, dist.ReduceOp.MAX, group)
            right = scores.sub_(largest).gather(1, targets[chunk]) * is_ours[chunk]
            both = torch.stack([scores.exp_().sum(1, keepdim=True), right])
            if group:
                dist.all_reduce(both, group=group)
            sums, right = both
            total += (sums.log() - right).sum()
            if learning:
                # This is sums * (softmax - one-hot). The division is left to the narrow matrices.
                errors = scores.scatter_add_(1, targets[chunk], -sums * is_ours[chunk]).to(hidden.dtype)
                scale = 1 / (sums * count)
                of_hidden[chunk] = product(errors, weight) * scale
                part = weight_gradient(errors, (hidden[chunk] * scale).to(hidden.dtype))
                of_weight = part.float() if of_weight is None else of_weight.add_(part)
                del errors, part
            del scores  # Or two chunks would be alive at once.
        ctx.gradients = of_hidden, of_weight
        return total / count

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_hidden, of_weight = ctx.gradients
        del ctx.gradients
        return of_hidden.mul_(outer), of_weight.mul_(outer).to(of_hidden.dtype), None, None, None
