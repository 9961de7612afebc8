# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The experts' feed-forward layers. `tokens` are sorted by expert, and `counts` says how many each has.

Either way, an expert without tokens computes too, so that it gets a gradient of zero and not none.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from seatrial.models.matmul import linear

_ALIGNMENT = 8  # The grouped kernels want 16 bytes, in the widths and in each group's rows.
_HOPPER_AND_BLACKWELL = (9, 10)


def has_grouped_product(stack: Tensor) -> bool:
    is_aligned = not any(size % _ALIGNMENT for size in stack.shape[1:])
    return stack.dtype == torch.bfloat16 and is_aligned and _has_kernel(stack.device)


@functools.cache
def _has_kernel(device: torch.device) -> bool:
    """Without one, torch loops too, and waits for the counts in each product and each of its gradients."""
    if device.type == "cuda":
        return not torch.version.hip and torch.cuda.get_device_capability(device)[0] in _HOPPER_AND_BLACKWELL
    key = torch._C._dispatch_key_for_device(device.type)
    return device.type != "cpu" and torch._C._dispatch_has_kernel_for_dispatch_key("aten::_grouped_mm", key)


def one_by_one(tokens: Tensor, counts: Tensor, gates: Tensor, ups: Tensor, downs: Tensor) -> Tensor:
    """The host waits for the counts."""
    experts = zip(tokens.split(counts.tolist()), gates.unbind(), ups.unbind(), downs.unbind(), strict=True)
    return torch.cat([linear(F.silu(linear(own, gate)) * linear(own, up), down) for own, gate, up, down in experts])


def all_at_once(tokens: Tensor, counts: Tensor, gates: Tensor, ups: Tensor, downs: Tensor) -> Tensor:
    """Three grouped products. Each expert's rows are padded with zeros, and no size depends on the counts."""
    sizes = (counts + _ALIGNMENT - 1).div(_ALIGNMENT, rounding_mode="floor").clamp(min=1) * _ALIGNMENT
    padding = sizes - counts
    padding_before = (padding.cumsum(0) - padding).repeat_interleave(counts, output_size=len(tokens))
    places = torch.arange(len(tokens), device=tokens.device) + padding_before
    rows = (len(tokens) // _ALIGNMENT + len(counts) + 2) * _ALIGNMENT  # torch wants some beyond the last group.
    padded = tokens.new_zeros(rows, tokens.shape[1]).index_put_((places,), tokens)
    ends = sizes.cumsum(0, dtype=torch.int32)

    def product(inputs: Tensor, stack: Tensor) -> Tensor:
        return F.grouped_mm(inputs, stack.transpose(1, 2), offs=ends)

    return product(F.silu(product(padded, gates)) * product(padded, ups), downs).index_select(0, places)
