# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The memory that a plan takes on one rank's device.

On an accelerator, that is what torch's allocator reserves: each of FSDP's streams keeps buffers of its own, and freed
blocks get split. The factors are fitted to the allocator, as docs/parallelism.md describes.
"""

from typing import TYPE_CHECKING

from seatrial.models.families import family_of
from seatrial.models.family import Kernels
from seatrial.models.loss import chunk_rows

if TYPE_CHECKING:
    from seatrial.models.plan import Plan

_SLACK = 1.075
# Bytes for each weight: of a block, and of the largest unit that FSDP gathers.
_OF_A_BLOCK, _OF_THE_LARGEST = 13.5, 9.0
_FIXED_BYTES = 128 << 20  # Workspaces, and small tensors in the allocator's segments of 2 and 20 MiB.


class Estimate:
    def __init__(self, plan: "Plan") -> None:
        self._plan, self._shape, self._layout = plan, plan.shape, plan.layout
        self._width = 2 if plan.bf16 else 4
        self._tokens = plan.micro_batch * plan.context / plan.layout.cp
        self._shard = plan.shape.parameters / plan.layout.shards / plan.layout.tp
        self._numbers = family_of(plan.shape).activations(plan.shape, plan.layout, _kernels_of(plan))

    def by_purpose(self) -> dict[str, float]:
        slack = 1 if self._plan.on_cpu else _SLACK
        memory = {
            "weights and optimizer": self._state() * slack,
            "gathered weights": self._gathered_weights(),
            "activations": self._activations() * slack,
            "loss": self._loss(),
        }
        if self._plan.on_cpu and self._plan.saves:
            memory["checkpoint copy"] = 12 * self._shard
        return memory

    def least(self) -> float:
        """An allocator that is short of room gives back what it has only reserved, and activations are roughest."""
        gathered = self._gathered_weights() * (1 if self._plan.on_cpu else 1 / 6)
        return self._state() + gathered + self._activations() / 2

    def _state(self) -> float:
        """fp32 weights, gradients and Adam's two moments."""
        return 0 if self._plan.offloads_weights else 16 * self._shard

    def _activations(self) -> float:
        plan, numbers = self._plan, self._numbers
        kept = {False: numbers.block, "selective": numbers.block_input + numbers.costly, True: numbers.block_input}
        if plan.offloads_activations:
            return self._tokens * self._width * numbers.block
        # On an accelerator, the block in hand finds some room among the buffers of the gathered weights.
        in_hand = numbers.block if plan.on_cpu else numbers.block / 2
        return self._tokens * self._width * (self._shape.num_layers * kept[plan.recompute] + in_hand)

    def _gathered_weights(self) -> float:
        shape, layout = self._shape, self._layout
        outside_blocks = max(0, shape.parameters - shape.num_layers * shape.block_parameters) / layout.tp
        others_experts = shape.experts * shape.feed_forward_parameters * (1 - 1 / layout.ep)
        block = (shape.block_parameters - others_experts) / layout.tp
        if self._plan.on_cpu:
            return (outside_blocks + 2 * block) * (self._width + 4)
        # The experts are a few tensors of one size, whose buffers are used again and not split.
        block -= 0.28 * shape.experts * shape.feed_forward_parameters / layout.ep / layout.tp
        head = shape.vocab_size * shape.hidden_width / layout.tp
        if self._numbers.has_all_logits:  # Such a model's embedding and head are gathered together.
            head = outside_blocks
        reserved = _OF_A_BLOCK * block + _OF_THE_LARGEST * max(block, head)
        if shape.tie_embeddings:  # It stays gathered, with its gradient, for the whole step.
            reserved += 2.5 * head
        if shape.vocab_size // layout.tp % layout.shards:  # Padded, it no longer fits the blocks that it has freed.
            reserved += 3.1 * head
        if layout.tp > 1:  # torch makes the gradient of the whole embedding, and then cuts it.
            reserved += 3 * head * layout.tp
        if not self._plan.bf16:
            reserved *= 1.25
        return reserved + min(_FIXED_BYTES, reserved)

    def _loss(self) -> float:
        words = self._shape.vocab_size // self._layout.tp
        rows = min(self._tokens, chunk_rows(words, self._plan.on_cpu))
        if self._numbers.has_all_logits:
            rows = 3 * self._tokens
        if self._plan.on_cpu:  # With the head's gradient, which an accelerator has among the gathered weights.
            rows += self._shape.hidden_width
        elif self._plan.compile and not self._numbers.has_all_logits:  # No fp32 copy is made.
            return rows * words * self._width / 2
        return rows * words * (4 + self._width)


def _kernels_of(plan: "Plan") -> Kernels:
    if plan.on_cpu or not plan.bf16:  # In fp32, attention's copies of the keys and values take as much as plain norms.
        return "plain"
    return "compiled" if plan.compile else "fused"
