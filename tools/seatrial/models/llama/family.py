# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Llama 2 and 3, and Mistral without a window."""

import functools

from seatrial.distributed.layout import Layout
from seatrial.models.family import Activations, Family, Kernels, Parts, Split
from seatrial.models.llama import config
from seatrial.models.llama.context_parallel import context_sizes, split_context
from seatrial.models.llama.model import Llama
from seatrial.models.llama.tensor_parallel import split_tensors, tensor_sizes
from seatrial.models.stored import load_weights, save_weights, surplus_weights
from seatrial.models.weights import draw_weights
from seatrial.spec.preset import Shape


def parts(model: Llama) -> Parts:
    blocks = list(model.layers.values())
    return Parts(blocks, blocks, blocks, model.embed_tokens if model.lm_head else None, model.lm_head)


def activations(shape: Shape, layout: Layout, kernels: Kernels, feed_forwards: int = 1) -> Activations:
    """`feed_forwards` are those that one token goes through."""
    width, inner = shape.hidden_width, feed_forwards * shape.intermediate_size / layout.tp
    stream = width / layout.tp if layout.sequence_parallel else width
    attention = (2 * width + 2 * shape.kv_heads * shape.head_width) / layout.tp  # Queries, keys, values and the result.
    if layout.cp > 1:  # Each is also there as it arrived, and in its new order.
        attention *= 3
    block = 2 * stream + 2 * width + attention + 4 * inner
    costly = (1 + feed_forwards) * width + attention + 2 * inner
    if kernels == "plain":
        block += 3 * stream
    if kernels == "compiled" and layout.cp == 1:
        block, costly = block - inner, costly - width
    if layout.tp > 1:  # The whole of what the ranks have exchanged for the products.
        costly += width
    return Activations(block, costly, block_input=stream)


LLAMA = Family(
    name="seatrial's Llama",
    has=lambda shape: type(shape) is Shape and not shape.experts,
    build=Llama,
    parts=parts,
    activations=activations,
    read_config=config.read_config,
    write_config=config.write_config,
    initialise=draw_weights,
    load=functools.partial(load_weights, config.stored_name),
    surplus=functools.partial(surplus_weights, config.stored_name, Llama),
    save=functools.partial(save_weights, config.stored_name),
    splits={"tp": Split(split_tensors, tensor_sizes), "cp": Split(split_context, context_sizes)},
    features=("--fp8", "pipeline stages"),
)
