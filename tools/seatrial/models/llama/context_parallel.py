# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Context parallelism as DeepSpeed-Ulysses does it, applied from outside.

Each rank has one stretch of every sequence. Around attention, an all-to-all trades that for some of the heads of
whole sequences. So any attention kernel and any backend will do, and the causal mask loads all ranks alike.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from seatrial.distributed.all_to_all import all_to_all
from seatrial.distributed.layout import Layout
from seatrial.distributed.meshes import context_group
from seatrial.models.llama.model import CausalMix, Llama
from seatrial.spec.preset import Shape


def split_context(model: Llama, layout: Layout, _mesh: object) -> None:
    """The model still takes whole sequences. It gives the logits or the mean loss of this rank's stretch."""
    group = context_group(layout)

    def own_stretch(position: int, _module: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        stretches = (each.chunk(layout.cp, 1)[group.rank()] for each in inputs[position:] if each is not None)
        return (*inputs[:position], *stretches)

    # The model's own tokens stay whole, since the rotary table takes its length from them.
    model.register_forward_pre_hook(functools.partial(own_stretch, 1))
    model.embed_tokens.register_forward_pre_hook(functools.partial(own_stretch, 0), prepend=True)
    for module in model.modules():
        if isinstance(module, CausalMix):
            module.forward = functools.partial(_mix_whole_sequences, module.forward, group)  # type: ignore[method-assign]


def context_sizes(shape: Shape, context: int, asked: Layout) -> dict[str, int]:
    heads = "query heads" if asked.tp == 1 else "query heads of one tensor-parallel rank"
    return {heads: shape.num_heads // asked.tp, "context tokens": context}


def _mix_whole_sequences(
    mix: Callable[..., torch.Tensor],
    group: dist.ProcessGroup,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    table: torch.Tensor,
) -> torch.Tensor:
    ranks = group.size()
    if (copies := ranks // math.gcd(ranks, k.shape[2])) > 1:  # So that each rank gets those of its queries.
        k, v = (heads.repeat_interleave(copies, 2) for heads in (k, v))
    # As (rank, stretch, batch, that rank's heads, width), all three in one exchange.
    shares = [heads.unflatten(2, (ranks, -1)).permute(2, 1, 0, 3, 4) for heads in (q, k, v)]
    sequences = all_to_all(torch.cat(shares, 3), group).flatten(0, 1).transpose(0, 1)
    mixed = mix(*sequences.split([share.shape[3] for share in shares], 2), table)
    stretch = all_to_all(mixed.transpose(0, 1).unflatten(0, (ranks, -1)), group)
    return stretch.permute(2, 1, 0, 3, 4).flatten(2, 3)
