# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The output layer and its cross-entropy, a chunk of tokens at a time.

All the logits of one Llama 3 sequence are 4 GiB in fp32, and the usual loss keeps several copies.
Here each chunk's gradient is worked out at once, and its logits are dropped.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from seatrial.distributed.device import has_native_bf16
from seatrial.models.matmul import adds_in_place, product, weight_gradient

IGNORED = -100
_LOGITS_ON_CPU, _LOGITS_ON_ACCELERATOR = 1 << 24, 1 << 28
_ROW_MULTIPLE = 128
_NUMBERS_IN_CACHE = 1 << 18


def chunk_rows(vocabulary: int, on_cpu: bool) -> int:
    fitting = (_LOGITS_ON_CPU if on_cpu else _LOGITS_ON_ACCELERATOR) // vocabulary
    return max(1, fitting // _ROW_MULTIPLE) * _ROW_MULTIPLE


def logits_of(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """All of them on each rank, also where `weight` is split by vocabulary over a mesh."""
    if not isinstance(weight, DTensor):
        return F.linear(hidden, weight)
    own = F.linear(_for_own_words(hidden, weight), weight.to_local())
    return DTensor.from_local(own, weight.device_mesh, [Shard(own.dim() - 1)], run_check=False).full_tensor()


def whole_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """As below, for a model that gives all its logits."""
    total = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum")
    return total / targets.numel()


def _for_own_words(hidden: torch.Tensor, weight: DTensor) -> torch.Tensor:
    if not isinstance(hidden, DTensor):
        hidden = DTensor.from_local(hidden, weight.device_mesh, [Replicate()], run_check=False)
    # Each rank's words contribute a part of the gradient.
    return hidden.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])


def chunked_cross_entropy(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, *, compiled: bool = False
) -> torch.Tensor:
    """`cross_entropy(linear(hidden, weight), targets)`. `weight` may be split by vocabulary over a mesh.

    An ignored target counts as a loss of zero, so that the mean of several ranks' means is that of all their tokens.
    """
    group = None
    if isinstance(weight, DTensor):
        hidden, group = _for_own_words(hidden, weight), weight.device_mesh.get_group()
        weight = weight.to_local()
    into_errors = _turn_into_errors_compiled if compiled else _turn_into_errors
    loss: torch.Tensor = _Loss.apply(
        hidden.flatten(0, -2), weight, targets.flatten(), group, into_errors, torch.is_grad_enabled()
    )
    return loss


def _in_cache(matrix: torch.Tensor) -> list[slice]:
    """Stretches of rows. On a CPU, their fp32 copies stay in the cache; a whole one would be fresh memory."""
    step = max(1, _NUMBERS_IN_CACHE // matrix.shape[1]) if matrix.is_cpu else len(matrix)
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def _turn_into_errors(scores: torch.Tensor, targets: torch.Tensor, is_ours: torch.Tensor, group: Any) -> torch.Tensor:
    """In place, into softmax minus one-hot. Returns the log of each row's sum of exponentials."""
    log_sums = []
    for rows in [slice(None)] if group else _in_cache(scores):
        exact = scores[rows].float()
        largest = exact.amax(1, keepdim=True)
        log_sum = largest - torch.softmax(exact, 1, out=exact).amax(1, keepdim=True).log()
        if group:  # So far, these are the odds among this rank's words.
            own, log_sum = log_sum, _over_all_words(log_sum, group)
            exact.mul_((own - log_sum).exp())
        scores[rows] = exact.scatter_add_(1, targets[rows], -is_ours[rows].float())
        log_sums.append(log_sum)
    return torch.cat(log_sums)


def _turn_into_errors_compiled(
    scores: torch.Tensor, targets: torch.Tensor, is_ours: torch.Tensor, group: Any
) -> torch.Tensor:
    """The same in two kernels, which read the scores as they are and keep their fp32 values in registers."""
    log_sums: torch.Tensor = _compiled(_log_sums)(scores)
    if group:
        log_sums = _over_all_words(log_sums, group)
    _compiled(_overwrite_with_errors)(scores, log_sums, targets, is_ours)
    return log_sums


def _log_sums(scores: torch.Tensor) -> torch.Tensor:
    return scores.float().logsumexp(1, keepdim=True)


def _overwrite_with_errors(
    scores: torch.Tensor, log_sums: torch.Tensor, targets: torch.Tensor, is_ours: torch.Tensor
) -> None:
    is_right = (torch.arange(scores.shape[1], device=scores.device) == targets) & is_ours
    scores.copy_((scores.float() - log_sums).exp() - is_right.float())


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def _over_all_words(log_sums: torch.Tensor, group: Any) -> torch.Tensor:
    of_each_rank = log_sums.new_empty(dist.get_world_size(group), *log_sums.shape)
    dist.all_gather(list(of_each_rank), log_sums, group)
    return of_each_rank.logsumexp(0)


@functools.cache
def _has_fp32_sums(device: torch.device) -> bool:
    """cuBLAS can add a bf16 product straight into fp32, which saves a copy as large as the head, and a pass over it."""
    return not torch.version.hip and has_native_bf16(device)


def _add_weight_gradient(total: torch.Tensor | None, errors: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """One chunk's, in fp32."""
    if errors.is_cuda and errors.dtype == hidden.dtype == torch.bfloat16 and _has_fp32_sums(errors.device):
        if total is None:
            return torch.mm(errors.T, hidden, out_dtype=torch.float32)
        return torch.addmm(total, errors.T, hidden, out_dtype=torch.float32, out=total)
    if total is not None and adds_in_place(total, errors, hidden):
        return total.addmm_(errors.T, hidden)
    part = weight_gradient(errors, hidden)
    if total is None:
        return part.float()
    for rows in [slice(None)] if part.dtype == total.dtype else _in_cache(part):
        total[rows].add_(part[rows])
    return total


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        group: Any,
        into_errors: Callable[..., torch.Tensor],
        learning: bool,
    ) -> torch.Tensor:
        words, count = len(weight), len(hidden)
        counts = targets[:, None] != IGNORED
        targets = targets[:, None] - (dist.get_rank(group) * words if group else 0)
        is_ours = (targets >= 0) & (targets < words)
        targets = targets.clamp(0, words - 1)
        total = hidden.new_zeros((), dtype=torch.float32)
        of_hidden, of_weight = torch.empty_like(hidden), None
        rows = chunk_rows(words, hidden.is_cpu)
        for start in range(0, count, rows):
            chunk = slice(start, start + rows)
            scores = product(hidden[chunk], weight.T)
            right = scores.gather(1, targets[chunk]).float() * is_ours[chunk]
            log_sums = into_errors(scores, targets[chunk], is_ours[chunk], group)
            if group:
                dist.all_reduce(right, group=group)
            total += ((log_sums - right) * counts[chunk]).sum()
            if learning:  # The division by the count is left to the narrow matrices.
                of_hidden[chunk] = product(scores, weight).div_(count).mul_(counts[chunk])
                of_weight = _add_weight_gradient(of_weight, scores, (hidden[chunk] / count).mul_(counts[chunk]))
            del scores  # Or two chunks would be alive at once.
        ctx.gradients = of_hidden, of_weight
        return total / count

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_hidden, of_weight = ctx.gradients
        del ctx.gradients
        return of_hidden.mul_(outer), of_weight.mul_(outer).to(of_hidden.dtype), None, None, None, None
