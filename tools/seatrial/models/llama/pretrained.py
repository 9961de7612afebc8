# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Reading and writing a Llama as Hugging Face stores it: config.json and safetensors."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from seatrial.base.errors import Failure, UsageError
from seatrial.base.files import write_atomically, write_failure
from seatrial.base.text import read_json
from seatrial.data import hub
from seatrial.distributed.fsdp import whole
from seatrial.distributed.runtime import watchdog, world
from seatrial.models.llama import model as llama
from seatrial.models.llama.weights import fill
from seatrial.protocol import Kind
from seatrial.spec.preset import Shape

_FILE_BYTES = 2 << 30
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_CONFIG_KEYS = {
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


def read_shape(source: str) -> Shape:
    path = hub.file_of(source, "config.json")
    config = _read_json(path)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    family = "mistral" if config.get("model_type") == "mistral" else "llama_v3" if scaled else "llama_v2"
    values = {ours: config[theirs] for ours, theirs in _CONFIG_KEYS.items() if theirs in config}
    values |= {
        "rope_theta": rope.get("rope_theta", config.get("rope_theta", 1e4)),
        "rope_scaling_factor": rope.get("factor", 1.0),
    }
    try:
        shape = msgspec.convert(values | {"model_type": family}, Shape).completed()
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} does not describe a Llama: {error}") from None
    supported = {
        "model_type": config.get("model_type") in ("llama", "mistral"),
        "hidden_act": config.get("hidden_act", "silu") == "silu",
        "head_dim": config.get("head_dim") in (None, shape.head_width),
        "rope scaling": not scaled or _LLAMA3_ROPE.items() <= rope.items(),
        **{key: not config.get(key) for key in ("attention_bias", "mlp_bias", "sliding_window")},
    }
    if lacking := [key for key, fine in supported.items() if not fine]:
        raise UsageError(f"{path}: our Llama cannot stand for this model, because of its {', '.join(lacking)}")
    return shape


def weight_files(source: str) -> list[Path]:
    if single := hub.optional_file_of(source, "model.safetensors"):
        return [single]
    index = _read_json(hub.file_of(source, "model.safetensors.index.json"))
    return [hub.file_of(source, name) for name in sorted(set(index["weight_map"].values()))]


def load_pretrained(model: llama.Llama, files: list[Path]) -> None:
    try:
        opened = [safe_open(path, "pt") for path in files]
    except SafetensorError as error:
        raise UsageError(f"the weights in {files[0].parent} are damaged: {error}") from None
    homes = {name: file for file in opened for name in file.keys()}  # noqa: SIM118 - not a dict

    def value_of(name: str, size: torch.Size) -> torch.Tensor:
        key = _stored_name(name)
        value: torch.Tensor | None = homes[key].get_tensor(key) if key in homes else None
        if value is None or value.shape != size:
            raise UsageError(f"the weights in {files[0].parent} have no {key} of size {list(size)}")
        return value

    fill(model, value_of)


def require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"--export_to {folder} is not empty, and nothing is overwritten. Name a new folder.")


def export(
    model: llama.Llama, folder: Path, context: int, tokenizer_file: Path | None, kept: Mapping[str, Path] | None = None
) -> None:
    """A collective. Rank 0 holds one file's worth of tensors at a time; config.json comes last.

    `kept` has the source's other files, by name. Only rank 0 needs it.
    """
    copied = {**(kept or {}), **({"tokenizer.json": tokenizer_file} if tokenizer_file else {})}
    config, dtype = _exported_config(model.shape, context, copied.pop("config.json", None))
    groups: list[dict[str, torch.Tensor]] = [{}]
    for name, parameter in model.named_parameters():
        if sum(4 * tensor.numel() for tensor in groups[-1].values()) > _FILE_BYTES:
            groups.append({})
        groups[-1][_stored_name(name)] = parameter
    writes = world().rank == 0
    homes: dict[str, str] = {}
    try:
        for number, group in enumerate(groups, 1):
            file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if len(groups) > 1 else "model.safetensors"
            tensors = {
                name: tensor.to("cpu", dtype) for name, part in group.items() for tensor in [whole(part)] if writes
            }
            homes |= dict.fromkeys(group, file)
            if writes:
                with watchdog().busy():
                    _write_weights(tensors, folder / file)
        for name, path in copied.items() if writes else ():
            shutil.copyfile(path, folder / name)
    except OSError as error:
        raise write_failure(folder, error) from None
    except SafetensorError as error:
        raise Failure(f"cannot write {folder}: {error}", kind=Kind.STORAGE) from None
    if writes and len(groups) > 1:
        index = {"metadata": {"total_size": dtype.itemsize * model.shape.parameters}, "weight_map": homes}
        write_atomically(folder / "model.safetensors.index.json", json.dumps(index, indent=1))
    if writes:
        write_atomically(folder / "config.json", json.dumps(config, indent=1))


def _exported_config(shape: Shape, context: int, source: Path | None) -> tuple[dict[str, Any], torch.dtype]:
    config = _read_json(source) if source else hugging_face_config(shape, context)
    if context > config.get("max_position_embeddings", 0):
        config["max_position_embeddings"] = context
    return config, _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), torch.float32)


def _write_weights(tensors: dict[str, torch.Tensor], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    mode = path.stat().st_mode  # The umask's. safetensors renames a private temporary file over it.
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)


def hugging_face_config(shape: Shape, context: int) -> dict[str, Any]:
    family = "mistral" if shape.model_type == "mistral" else "llama"
    scaled = shape.rope_scaling_factor != 1
    return {theirs: getattr(shape, ours) for ours, theirs in _CONFIG_KEYS.items()} | {
        "model_type": family,
        "architectures": [f"{family.title()}ForCausalLM"],
        "dtype": "float32",
        "sliding_window": None,
        "max_position_embeddings": max(
            context, int(llama.ORIGINAL_CONTEXT * (shape.rope_scaling_factor or 1)) * scaled
        ),
        "rope_theta": shape.rope_theta,
        "rope_scaling": _LLAMA3_ROPE | {"factor": shape.rope_scaling_factor} if scaled else None,
    }


def _stored_name(name: str) -> str:
    return name if name.startswith("lm_head") else f"model.{name}"


def _read_json(path: Path) -> dict[str, Any]:
    if not isinstance(table := read_json(path), dict):
        raise UsageError(f"{path}: expected a JSON object")
    return table
