# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A Llama's shape as Hugging Face's config.json has it."""

from typing import Any

import msgspec

from seatrial.models.family import Config
from seatrial.models.llama import model as llama
from seatrial.spec.preset import Shape

CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_width": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "intermediate_size": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": llama.LOW_FREQUENCY_FACTOR,
    "high_freq_factor": llama.HIGH_FREQUENCY_FACTOR,
    "original_max_position_embeddings": llama.ORIGINAL_CONTEXT,
}


def read_config(config: Config) -> Shape | None:
    if config.get("model_type") == "mistral":
        # Where the key is missing, transformers gives a Mistral a window.
        return read_sizes(config, model_type="mistral") if "sliding_window" in config else None
    if config.get("model_type") == "llama":
        return read_sizes(config, model_type="llama_v3" if _is_scaled(config) else "llama_v2")
    return None


def read_sizes(config: Config, **values: Any) -> Shape | None:
    """`values` are for keys that `config` may lack. None, if our blocks would compute something else."""
    rope = _rope(config)
    values |= {ours: config[theirs] for ours, theirs in CONFIG_KEYS.items() if theirs in config}
    values["rope_theta"] = rope.get("rope_theta", config.get("rope_theta", values.get("rope_theta", 1e4)))
    shape = msgspec.convert(values | {"rope_scaling_factor": rope.get("factor", 1.0)}, Shape)
    is_ours = (
        config.get("hidden_act", "silu") == "silu"
        and config.get("head_dim") in (None, shape.hidden_width / shape.num_heads)
        and (not _is_scaled(config) or _LLAMA3_ROPE.items() <= rope.items())
        and not any(config.get(key) for key in ("attention_bias", "mlp_bias", "sliding_window", "router_jitter_noise"))
    )
    return shape.completed() if is_ours else None


def write_config(shape: Shape, context: int, source: Config | None) -> Config:
    config = source or hugging_face_config(shape, context)
    return config | {"max_position_embeddings": max(context, config.get("max_position_embeddings", 0))}


def hugging_face_config(shape: Shape, context: int) -> Config:
    kind = shape.model_type.partition("_v")[0]
    scaled = shape.rope_scaling_factor != 1
    return {theirs: getattr(shape, ours) for ours, theirs in CONFIG_KEYS.items()} | {
        "model_type": kind,
        "architectures": [f"{kind.title()}ForCausalLM"],
        "dtype": "float32",
        "sliding_window": None,
        "max_position_embeddings": max(
            context, int(llama.ORIGINAL_CONTEXT * (shape.rope_scaling_factor or 1)) * scaled
        ),
        "rope_theta": shape.rope_theta,
        "rope_scaling": _LLAMA3_ROPE | {"factor": shape.rope_scaling_factor} if scaled else None,
    }


def stored_name(name: str) -> str:
    return name if name.startswith("lm_head") else f"model.{name}"


def _rope(config: Config) -> Config:
    return config.get("rope_parameters") or config.get("rope_scaling") or {}


def _is_scaled(config: Config) -> bool:
    return bool(_rope(config).get("rope_type", _rope(config).get("type", "default")) != "default")
