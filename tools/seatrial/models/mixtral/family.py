# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Mixtral, as far as it differs from the Llama."""

import functools
from dataclasses import replace

from seatrial.distributed.layout import Layout
from seatrial.models.family import Activations, Config, Kernels, Parts, Split
from seatrial.models.llama import config as llama_config
from seatrial.models.llama import family as llama
from seatrial.models.llama.context_parallel import context_sizes
from seatrial.models.mixtral.model import Mixtral
from seatrial.models.mixtral.parallel import split_context, split_experts
from seatrial.models.stored import load_weights, save_weights, surplus_weights
from seatrial.spec.preset import MIXTURE_DEFAULTS, Shape

_STORED_STACKS = {"gate_proj": "{}.w1.weight", "down_proj": "{}.w2.weight", "up_proj": "{}.w3.weight"}


def _parts(model: Mixtral) -> Parts:
    dense = llama.parts(model)
    attention = [block.get_submodule("self_attn") for block in dense.blocks]
    experts = {block: block.get_submodule("mlp.experts") for block in dense.blocks}
    # The experts are not compiled, since their time goes into three products.
    return replace(dense, compiled=attention, recomputed_selectively=[*attention, *experts.values()], experts=experts)


def _activations(shape: Shape, layout: Layout, kernels: Kernels) -> Activations:
    """For a router that chooses evenly. The experts are not compiled."""
    dense = llama.activations(shape, layout, "fused" if kernels == "compiled" else kernels, shape.experts_per_token)
    routed, norms = shape.experts_per_token * shape.hidden_width, 5 * shape.hidden_width
    return replace(dense, block=dense.block + 3 * routed, costly=dense.costly + 2 * routed + norms)


def _read_config(config: Config) -> Shape | None:
    if config.get("model_type") != "mixtral":
        return None
    mixture = {key: config.get(key) for key in MIXTURE_DEFAULTS}
    return llama_config.read_sizes(config, model_type="mixtral", rope_theta=1e6, **mixture)


def _write_config(shape: Shape, context: int, source: Config | None) -> Config:
    mixture = {} if source else {key: getattr(shape, key) for key in MIXTURE_DEFAULTS}
    return llama_config.write_config(shape, context, source) | mixture


def _stored_name(name: str) -> str:
    module, _, last = llama_config.stored_name(name).replace(".mlp.", ".block_sparse_moe.").rpartition(".")
    return f"{module}.{_STORED_STACKS.get(last, last)}"


MIXTRAL = replace(
    llama.LLAMA,
    name="seatrial's Mixtral",
    has=lambda shape: type(shape) is Shape and shape.experts > 0,
    build=Mixtral,
    parts=_parts,
    activations=_activations,
    read_config=_read_config,
    write_config=_write_config,
    load=functools.partial(load_weights, _stored_name),
    surplus=functools.partial(surplus_weights, _stored_name, Mixtral),
    save=functools.partial(save_weights, _stored_name),
    splits={
        "ep": Split(split_experts, lambda shape, _context, _asked: {"experts": shape.experts}),
        "cp": Split(split_context, context_sizes),
    },
    features=(),
)
