# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Attention and its gradients, through the kernels that training takes on this device.

Those add in no fixed order, so the bit-for-bit step cannot use them: on an H100 it gets flash attention, and training
cuDNN's. Here the results must agree within rounding.
"""

import functools

import torch

from seatrial.acceptance.checks.compute import ROUNDING
from seatrial.distributed.device import has_native_bf16
from seatrial.models.llama.model import CausalMix
from seatrial.probes.bench import Bench, error_of, seeded
from seatrial.probes.repeated import Repeated

# As in Llama 3, since torch chooses its kernel by these.
_HEAD_WIDTH, _HEADS_OF_A_GROUP = 128, 4
_LONGEST_CONTEXT = 512
_MOST_SEQUENCES = 16  # With them, each of an H100's 132 multiprocessors has work.


class RepeatedAttention(Repeated):
    def __init__(self, bench: Bench) -> None:
        device = bench.world.device
        precision, dtype = ("bf16", torch.bfloat16) if has_native_bf16(device) else ("fp32", torch.float32)
        context, sequences = min(bench.side // 4, _LONGEST_CONTEXT), max(1, min(bench.side // 512, _MOST_SEQUENCES))
        # Queries, keys, values, and the gradient of the output.
        sizes = [(1, context, heads, _HEAD_WIDTH) for heads in (_HEADS_OF_A_GROUP, 1, 1, _HEADS_OF_A_GROUP)]
        drawn = [torch.randn(size, generator=seeded(seed)).to(dtype) for seed, size in enumerate(sizes)]
        expected = _with_gradients(*(each.double() for each in drawn))
        operands = [each.to(device).repeat(sequences, 1, 1, 1) for each in drawn]
        call = functools.partial(_with_gradients, *operands)
        super().__init__(bench, precision, call, lambda first: max(error_of(each, expected[0]) for each in first))
        self._allowed = ROUNDING[precision] * self._first.abs().amax()

    def _differs(self, result: torch.Tensor) -> torch.Tensor:
        return ~((result - self._first).abs().amax() <= self._allowed)  # So that a NaN differs.

    def _digest(self) -> str:
        """Sound devices differ in their bits, and so agree only on this."""
        return "rounding" if self._error <= ROUNDING[self._precision] else "wrong"


def _with_gradients(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, of_output: torch.Tensor) -> torch.Tensor:
    """A row for each sequence."""
    q, k, v = (each.detach().requires_grad_() for each in (q, k, v))
    no_rotation = torch.stack([torch.ones(1, device=q.device), torch.zeros(1, device=q.device)])
    output = CausalMix()(q, k, v, no_rotation)
    gradients = torch.autograd.grad(output, (q, k, v), of_output)
    return torch.cat([each.flatten(1) for each in (output.detach(), *gradients)], 1)
