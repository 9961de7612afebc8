# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A whole training step that repeats bit for bit, with a checksum after each operator to tell where it went wrong."""

from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from seatrial.acceptance.checks.compute import Work
from seatrial.distributed.device import has_native_bf16
from seatrial.probes.bench import LARGEST_ERROR, Bench, seeded
from seatrial.probes.operands import drawn_rows, repeated_rows
from seatrial.probes.operators import deterministic, fused_adam
from seatrial.probes.repeated import Repeated

_HEAD_WIDTH, _SEQUENCES = 64, 4
_INTEGERS = {2: torch.int16, 4: torch.int32}


class Checksums(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators: list[str] = []
        self.sums: list[torch.Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and importing dynamo takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for each in () if func.is_view else result if isinstance(result, tuple) else (result,):
            if isinstance(each, torch.Tensor) and each.dim() and each.is_floating_point():
                self.operators.append(func.overloadpacket.__name__)
                self.sums.append(each.detach().view(_INTEGERS[each.element_size()]).sum(dtype=torch.int32))
        return result


class RepeatedStep(Repeated):
    """One decoder block, from the embedding to the optimizer. On a large GPU it has 8,192 tokens of width 2,048."""

    def __init__(self, bench: Bench) -> None:
        device, width = bench.world.device, _HEAD_WIDTH if bench.on_cpu else max(_HEAD_WIDTH, bench.side // 4)
        dtype = torch.bfloat16 if not bench.on_cpu and has_native_bf16(device) else torch.float32
        multiples = [(4, 1), (3, 1), (1, 1), (8, 1), (1, 4), (4, 1)]  # In the order in which `_loss` names them.
        shapes = [(rows * width, columns * width) for rows, columns in multiples]
        self._weights = []
        for seed, (rows, columns) in enumerate(shapes):
            distinct = drawn_rows(rows, columns, seed) / columns**0.5
            self._weights.append(repeated_rows(distinct.to(dtype), rows, device).requires_grad_())
        self._tokens = torch.randint(4 * width, (_SEQUENCES, width + 1), generator=seeded(0)).to(device)
        super().__init__(bench, "exact", self._step, lambda first: 0.0 if first.isfinite().all() else LARGEST_ERROR)
        self._first_sums = self._sums
        # How often each checksum differed, in the steps that came out wrong and in all.
        self._in_wrong, self._in_all = torch.zeros(2, len(self._sums), dtype=torch.int64, device=device)

    def __call__(self) -> torch.Tensor | bool:
        is_wrong, differing = super().__call__(), self._sums != self._first_sums
        self._in_wrong += differing & is_wrong
        self._in_all += differing
        return is_wrong

    def report(self) -> Work:
        """A checksum that differs nearly as often in sound steps covers padding, which a kernel may leave unset."""
        work, in_sound = super().report(), self._in_all - self._in_wrong
        is_rarer_there = 3 * in_sound * work.unsteady <= 2 * self._in_wrong * (work.calls - 1 - work.unsteady)
        telling = ((self._in_wrong > 0) & is_rarer_there).tolist()
        origin = self._operators[telling.index(True)] if any(telling) else "the optimizer"
        return msgspec.structs.replace(work, origin=origin) if work.unsteady else work

    def _step(self) -> torch.Tensor:
        with deterministic(), Checksums() as checksums:
            gradients = torch.autograd.grad(self._loss(), self._weights)
        self._operators, self._sums = checksums.operators, torch.stack(checksums.sums)
        # The gradients too, since the optimizer's rounding would hide their last bits.
        updated = [fused_adam(each.detach(), gradient) for each, gradient in zip(self._weights, gradients, strict=True)]
        return torch.cat([each.flatten() for each in (*gradients, *updated)])

    def _loss(self) -> torch.Tensor:
        table, to_heads, from_heads, up, down, head = self._weights
        hidden = F.embedding(self._tokens[:, :-1], table)
        heads = F.linear(_normed(hidden), to_heads).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        hidden = hidden + F.linear(mixed.transpose(1, 2).flatten(2), from_heads)
        gate, value = F.linear(_normed(hidden), up).chunk(2, -1)
        hidden = hidden + F.linear(F.silu(gate) * value, down)
        logits = F.linear(_normed(hidden), head).flatten(0, 1).float()
        return F.cross_entropy(logits, self._tokens[:, 1:].flatten(), reduction="none").mean()


def _normed(hidden: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(hidden, hidden.shape[-1:], eps=1e-5)
