# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Matrix products through the quicker of torch's two CPU libraries.

torch multiplies fp32 matrices with MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN, which torch
also ships, does the same sums there in half the time. Everywhere else, these are torch's own operators.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from seatrial.distributed.device import cpu_fact

_PREFERS_ONEDNN = (
    cpu_fact("vendor_id") == "AuthenticAMD"
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_FEWEST_WEIGHTS = 1 << 14  # Below this, the detour costs more than it saves.


def _suits_onednn(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    plain = type(inputs) is torch.Tensor and not torch.compiler.is_compiling()
    return (
        _PREFERS_ONEDNN
        and plain
        and inputs.is_cpu
        and inputs.dtype == torch.float32
        and inputs.numel() > 0
        and weight.numel() >= _FEWEST_WEIGHTS
    )


def product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`left @ right + bias`, outside autograd."""
    if _suits_onednn(left, right):
        result: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right.T, bias, "none", [], "")
        return result
    return left @ right if bias is None else left @ right + bias


def adds_in_place(total: torch.Tensor, of_outputs: torch.Tensor, inputs: torch.Tensor) -> bool:
    """Whether torch's own product can add a weight's gradient to `total`, with no new memory. oneDNN's cannot."""
    return total.dtype == of_outputs.dtype == inputs.dtype and not _suits_onednn(of_outputs, inputs)


def weight_gradient(of_outputs: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """`of_outputs.T @ inputs`. oneDNN copies a transposed left side, so the narrower matrix goes there."""
    (rows, width), outputs = inputs.shape, of_outputs.shape[1]
    if _suits_onednn(of_outputs, inputs) and outputs > 2 * width and rows >= width:
        return product(inputs.T, of_outputs).T
    return product(of_outputs.T, inputs)


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    output: torch.Tensor = (_Linear.apply if _suits_onednn(inputs, weight) else F.linear)(inputs, weight, bias)
    return output


class Linear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, of_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        rows = of_outputs.flatten(0, -2)
        return (
            product(of_outputs, weight) if needed[0] else None,
            weight_gradient(rows, inputs.flatten(0, -2)) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )
