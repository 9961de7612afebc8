# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Mixtral in plain PyTorch. No token is dropped, however unevenly the router chooses."""

import torch
from torch import nn

from seatrial.distributed.fsdp import local_part
from seatrial.models.llama.model import Attention, Llama, rotary_table
from seatrial.models.mixtral.experts import all_at_once, has_grouped_product, one_by_one
from seatrial.spec.preset import Shape


class Experts(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Parameter(torch.empty(shape.experts, shape.intermediate_size, shape.hidden_width))
        self.up_proj = nn.Parameter(torch.empty(shape.experts, shape.intermediate_size, shape.hidden_width))
        self.down_proj = nn.Parameter(torch.empty(shape.experts, shape.hidden_width, shape.intermediate_size))

    def forward(self, tokens: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """`tokens` are sorted by expert, and `counts` says how many each has."""
        stacks = [local_part(stack) for stack in (self.gate_proj, self.up_proj, self.down_proj)]
        if has_grouped_product(stacks[0]):
            return all_at_once(tokens, counts, *stacks)
        return one_by_one(tokens, counts, *stacks)


class Choice(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, odds: torch.Tensor) -> torch.Tensor:
        return odds.detach().topk(self.count).indices


class Mixture(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate = nn.Linear(shape.hidden_width, shape.experts, bias=False)
        self.choose = Choice(shape.experts_per_token)
        self.experts = Experts(shape)

    def forward(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The output; and by sequence and expert, the share of tokens that chose it and its mean odds."""
        odds = self.gate(hidden).float().softmax(-1)
        chosen = self.choose(odds)
        weights = odds.gather(-1, chosen)
        weights = (weights / weights.sum(-1, keepdim=True)).to(hidden.dtype)
        slots = chosen.flatten(1)
        counts = slots.new_zeros(len(odds), odds.shape[-1]).scatter_add(1, slots, torch.ones_like(slots))

        order = slots.flatten().argsort(stable=True)
        tokens, origins = hidden.flatten(0, 1), order // chosen.shape[-1]
        outputs = self.experts(tokens.index_select(0, origins), counts.sum(0))
        mixed = torch.zeros_like(tokens).index_add(0, origins, outputs * weights.flatten()[order, None])
        return mixed.view_as(hidden), counts / hidden.shape[1], odds.mean(1)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.hidden_width, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden_width, shape.norm_eps)
        self.mlp = Mixture(shape)

    def forward(self, hidden: torch.Tensor, table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), table)
        mixed, shares, odds = self.mlp(self.post_attention_layernorm(hidden))
        return hidden + mixed, shares, odds


class Imbalance(nn.Module):
    """The Switch Transformer's balancing loss, for each layer and sequence. Over a batch, it would vary by layout."""

    def forward(self, shares: torch.Tensor, odds: torch.Tensor) -> torch.Tensor:
        return (shares * odds).sum(-1).mean() * shares.shape[-1]


class Mixtral(Llama):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, Block)
        self.imbalance = Imbalance()

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor | None = None, *, share: float = 1) -> torch.Tensor:
        """In training, the loss includes the balancing loss."""
        table = rotary_table(self.shape, tokens.shape[1], tokens.device)
        hidden, routing = self.embed_tokens(tokens), []
        for block in self.layers.values():
            hidden, *of_block = block(hidden, table)
            routing.append(of_block)
        output = self.predict(hidden, targets, share)
        if targets is not None and self.training:
            shares, odds = map(torch.stack, zip(*routing, strict=True))
            output = output + self.shape.router_aux_loss_coef * self.imbalance(shares, odds)
        return output
