# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Expert and context parallelism for Mixtral, applied from outside."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

from seatrial.distributed.all_to_all import all_to_all
from seatrial.distributed.layout import Layout
from seatrial.distributed.meshes import context_group, expert_mesh
from seatrial.models.llama import context_parallel
from seatrial.models.mixtral.model import Experts, Mixtral


def split_experts(model: Mixtral, layout: Layout, _mesh: object) -> None:
    mesh = expert_mesh(layout)["ep"]
    for module in model.modules():
        if isinstance(module, Experts):
            for name, stack in list(module.named_parameters()):
                setattr(module, name, nn.Parameter(distribute_tensor(stack, mesh, [Shard(0)])))
            module.forward = functools.partial(_visit_experts, module, mesh.get_group())  # type: ignore[method-assign]


def split_context(model: Mixtral, layout: Layout, mesh: object) -> None:
    context_parallel.split_context(model, layout, mesh)
    group = context_group(layout)

    def of_whole_sequences(_module: object, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        """The odds stay this rank's own: the loss is linear in them, and is averaged over the ranks."""
        shares = inputs[0].detach() / layout.cp
        dist.all_reduce(shares, group=group)
        return shares, inputs[1]

    model.imbalance.register_forward_pre_hook(of_whole_sequences)


def _visit_experts(
    experts: Experts, group: dist.ProcessGroup, tokens: torch.Tensor, counts: torch.Tensor
) -> torch.Tensor:
    """Each token travels to the rank that has its expert, and its result travels back."""
    ranks = group.size()
    # Both by rank and then by that rank's expert. The exchange needs its sizes on the host.
    both = torch.stack([counts, all_to_all(counts, group)]).view(2, ranks, -1)
    (sent, received), coming = both.sum(2).cpu().tolist(), both[1]
    # An expert's gradient is a sum over these ranks, where FSDP makes every other one a mean.
    arrived = all_to_all(tokens, group, sent, received, gradient_scale=ranks)
    expert_of_piece = torch.arange(coming.shape[1], device=coming.device).repeat(ranks)
    order = expert_of_piece.repeat_interleave(coming.flatten(), output_size=sum(received)).argsort(stable=True)
    outputs = Experts.forward(experts, arrived.index_select(0, order), coming.sum(0))
    by_rank = outputs.index_select(0, order.argsort())
    return all_to_all(by_rank, group, received, sent, gradient_scale=1 / ranks)
