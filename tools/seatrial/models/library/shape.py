# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The shape of a `transformers` model: its config, and sizes that are counted on the model itself."""

import json
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from seatrial.base.errors import UsageError, import_extra, suggestion
from seatrial.distributed.fsdp import listed_modules
from seatrial.models.counted import CountedShape
from seatrial.models.family import TOKENIZER_KEY, Config
from seatrial.models.llama.config import CONFIG_KEYS
from seatrial.spec.preset import MAX_LAYERS, MODEL_TYPES, Shape

_NOT_COMPUTING = (
    *("transformers_version", "architectures", "auto_map", "dtype", "torch_dtype", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "id2label", "label2id", "problem_type"),
    *("bos_token_id", "eos_token_id", "initializer_range", TOKENIZER_KEY),
)
"""Keys of a config that change nothing once the weights are drawn."""
_OF_A_HEAD = re.compile("summary_|classifier_")
"""Settings of heads that a causal model does not have."""


class LibraryShape(CountedShape, frozen=True, kw_only=True):
    config: str
    """As JSON."""

    def completed(self) -> "LibraryShape":
        return self

    @property
    def identity(self) -> dict[str, Any]:
        sizes = ("model_type", "vocab_size", "hidden_width", "num_layers", "num_heads", "parameters")
        # With the library's defaults, so that a key which one start states and the next does not is compared too.
        settings = _computing(json.loads(parsed_config(self.config).to_json_string(use_diff=False)))
        ours = {name: getattr(self, name) for name in (*sizes, "router_aux_loss_coef")}
        return ours | {f"config.{key}": value for key, value in settings.items()}

    def flops_per_token(self, context: int) -> int:
        return 6 * self.multiplied + 12 * self.num_layers * self.hidden_width * context


def library() -> ModuleType:
    return import_extra("transformers", "hub")


def default_config(model_type: str) -> Any:
    known = library().models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if model_type not in known:
        raise UsageError(
            f"{model_type} is not one of {', '.join(MODEL_TYPES)}, nor a causal model of transformers"
            f" {library().__version__}.{suggestion(model_type, [*MODEL_TYPES, *known])}"
        )
    return library().CONFIG_MAPPING[model_type]()


def parsed_config(config: str) -> Any:
    settings = json.loads(config)
    return library().CONFIG_MAPPING[settings["model_type"]].from_dict(settings | {"use_cache": False})


def meta_model(config: str) -> Any:
    parsed = parsed_config(config)
    with torch.device("meta"):
        return library().AutoModelForCausalLM.from_config(parsed, dtype=torch.float32)


def read_config(config: Config, *, balanced: bool = False) -> LibraryShape:
    """As in the library, a mixture trains with its balancing loss only where that is asked for."""
    kind, text = str(config.get("model_type")), json.dumps(config)
    default_config(kind)
    if isinstance(layers := config.get("num_hidden_layers"), int) and layers > MAX_LAYERS:
        raise UsageError(f"{layers} layers are more than the {MAX_LAYERS} that seatrial takes")
    try:
        model = meta_model(text)
    except Exception as error:  # The library raises many kinds, some of them its own.
        raise UsageError(f"transformers cannot build this {kind}: {' '.join(str(error).split())}") from None
    sizes = model.config.get_text_config()
    if kind in library().models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder"):
        raise UsageError(f"this {kind} is no causal model: it would see the tokens that it is to predict")
    chosen = _size(sizes, "num_experts_per_tok") or 0
    if chosen > (experts := _size(sizes, "num_local_experts") or _size(sizes, "num_experts") or chosen):
        raise UsageError(f"num_experts_per_tok {chosen} is more than this {kind}'s {experts} experts")
    if balanced and not _can_balance(model):
        raise UsageError(f"a balancing weight would change nothing: this {kind} has no such loss that seatrial can add")
    balanced |= bool(getattr(sizes, "output_router_logits", False)) and _can_balance(model)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    blocks = [sum(each.numel() for each in block.parameters()) for block in listed_modules(model)]
    heads = _size(sizes, "num_attention_heads") or 1
    return LibraryShape(
        model_type=kind,
        vocab_size=sizes.vocab_size,
        hidden_width=head.shape[1],
        num_layers=len(blocks),
        num_heads=heads,
        num_key_value_heads=_size(sizes, "num_key_value_heads") or heads,
        intermediate_size=_size(sizes, "intermediate_size") or 4 * head.shape[1],
        tie_embeddings=embedding is head,
        router_aux_loss_coef=model.router_aux_loss_coef if balanced else None,
        config=text,
        counted=sum(each.numel() for each in model.parameters()),
        largest_block=max(blocks),
        multiplied=sum(blocks) - _idle_experts(model, sizes) + head.numel(),
    )


def config_for(model_type: str, shape: Shape, context: int, settings: Mapping[str, Any]) -> Config:
    """The library's defaults, with those of `shape`'s sizes that this type has, and then `settings`."""
    defaults = default_config(model_type)
    wanted = {theirs: getattr(shape, ours) for ours, theirs in CONFIG_KEYS.items() if ours != "norm_eps"}
    wanted |= {"num_key_value_heads": shape.kv_heads, "max_position_embeddings": context}
    wanted |= {"head_dim": shape.head_width} if "head_dim" in defaults.to_dict() else {}
    config = with_own_keys(defaults, {key: value for key, value in wanted.items() if hasattr(defaults, key)})
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if isinstance(token := getattr(defaults, key, None), int) and token >= shape.vocab_size:
            config[key] = None
    return config | dict(settings) | {"model_type": model_type}


def with_own_keys(defaults: Any, settings: Config) -> Config:
    """A config takes the common names too, but stores its own."""
    return {defaults.attribute_map.get(key, key): value for key, value in settings.items()}


def require_settings(shape: LibraryShape, settings: Config) -> None:
    """A config may overrule a setting, as Qwen's does a window that is not also switched on."""
    held = json.loads(parsed_config(shape.config).to_json_string(use_diff=False))
    for key, value in settings.items():
        if not isinstance(value, dict) and held.get(key, value) != value:  # A table is filled up with defaults.
            raise UsageError(
                f"{key}={json.dumps(value)} would change nothing: this {shape.model_type}'s config turns it into"
                f" {json.dumps(held[key])}. It may need another key of --model_config beside it."
            )


def has_weights_sized_by(shape: LibraryShape, keys: list[str]) -> bool:
    config = parsed_config(shape.config)
    doubled = with_own_keys(config, {key: 2 * getattr(config, key) for key in keys if _size(config, key)})
    try:
        larger = meta_model(json.dumps(json.loads(shape.config) | doubled))
    except Exception:  # Whatever the library raises, it has looked at them.
        return True
    return sum(each.numel() for each in larger.parameters()) != shape.parameters


def has_dropout(shape: LibraryShape) -> bool:
    settings = parsed_config(shape.config).get_text_config().to_dict()
    rates = (value for key, value in settings.items() if re.search("drop|jitter", key) and not _OF_A_HEAD.match(key))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def positions(shape: LibraryShape) -> int | None:
    return _size(parsed_config(shape.config).get_text_config(), "max_position_embeddings")


def require_positions(shape: LibraryShape, context: int) -> None:
    """Past the end of a table of positions, a kernel would fail, and look like a sick device."""
    config = parsed_config(shape.config).get_text_config()
    most = None if getattr(config, "rope_parameters", None) else positions(shape)
    if most and context > most:
        raise UsageError(f"this {shape.model_type} has {most} positions, fewer than --max_context_width {context}")


def _can_balance(model: Any) -> bool:
    """Some configs have a weight for the balancing loss that their models never use."""
    has_routers = any("expert" in name or "moe" in name for name, _ in model.named_parameters())
    return has_routers and hasattr(model, "router_aux_loss_coef")


def _computing(config: Config) -> Config:
    """A private key, such as `_name_or_path`, says where the model came from. Some configs hold others."""
    return {
        key: _computing(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _NOT_COMPUTING and not key.startswith("_")
    }


def _size(config: Any, name: str) -> int | None:
    """Some models have one for each layer."""
    value = getattr(config, name, None)
    return value if isinstance(value, int) else None


def _idle_experts(model: Any, config: Any) -> int:
    chosen = _size(config, "num_experts_per_tok")
    stacks = (each for name, each in model.named_parameters() if ".experts." in name and each.dim() == 3)
    return sum(each[chosen:].numel() for each in stacks) if chosen else 0
