# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The operators of a training step, each as a function of two square matrices. All repeat bit for bit."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

Operator = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_HEADS = 4


def _heads(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.view(_HEADS, -1, matrix.shape[1])


def _attention(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    queries, keys = _heads(left)[None], _heads(right)[None]
    return F.scaled_dot_product_attention(queries, keys, queries, is_causal=True)


def _backward(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    inputs = left.detach().requires_grad_()
    outputs = F.silu(F.rms_norm(inputs, inputs.shape[1:])).log_softmax(1)
    return torch.autograd.grad(outputs, inputs, right)[0]


def _adam(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left.addcdiv(left.lerp(right, 0.1), right.square().add(1).sqrt(), value=-0.5)


PRODUCTS: dict[str, Operator] = {
    "mm": torch.mm,
    "addmm": lambda left, right: torch.addmm(right[0], left, right.T),
    "bmm": lambda left, right: torch.bmm(_heads(left), _heads(right).mT),
}
"""On small whole numbers these are exact in every dtype, whatever the order of their sums."""

OTHERS: dict[str, Operator] = {
    "attention": _attention,
    "softmax": lambda left, _right: left.softmax(1),
    "layer norm": lambda left, right: F.layer_norm(left, left.shape[1:], right[0], right[1]),
    "gated activation": lambda left, right: F.silu(left) * right + F.gelu(right),
    "embedding": lambda left, _right: F.embedding(torch.arange(len(left), device=left.device).flip(0), left),
    "sum": lambda left, right: (left - right).abs().sum(0),
    "cast": lambda left, _right: left.to(torch.bfloat16).float(),
    "backward": _backward,
    "optimizer step": _adam,
}
