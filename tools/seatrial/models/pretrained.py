# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Reading and writing a model as Hugging Face stores it: config.json and safetensors."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError

from seatrial.base.errors import Failure, UsageError
from seatrial.base.files import write_atomically, write_failure
from seatrial.base.text import read_json
from seatrial.data import hub
from seatrial.distributed.runtime import world
from seatrial.models.families import FAMILIES, family_of
from seatrial.models.family import Config, Model
from seatrial.protocol import Kind
from seatrial.spec.preset import Shape

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def read_config(source: str) -> Config:
    return _read_json(hub.file_of(source, "config.json"))


def read_shape(source: str) -> Shape:
    """In the first family that can stand for the model."""
    config = read_config(source)
    if config.get("quantization_config"):
        raise UsageError(f"{source} is quantized, and training needs the full weights")
    try:
        return next(shape for family in FAMILIES if (shape := family.read_config(config)))
    except (msgspec.ValidationError, UsageError) as error:
        raise UsageError(f"the config.json of {source}: {error}") from None


def weight_files(source: str) -> list[Path]:
    if single := hub.optional_file_of(source, "model.safetensors"):
        return [single]
    index = _read_json(hub.file_of(source, "model.safetensors.index.json"))
    return [hub.file_of(source, name) for name in sorted(set(index["weight_map"].values()))]


def load_pretrained(model: Model, files: list[Path]) -> None:
    family_of(model.shape).load(model, files)


def require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"--export_to {folder} is not empty, and nothing is overwritten. Name a new folder.")


def export(
    model: Model, folder: Path, context: int, tokenizer_file: Path | None, kept: Mapping[str, Path] | None = None
) -> None:
    """A collective. config.json comes last, so that a folder which has it is whole.

    `kept` has the source's other files, by name. Only rank 0 needs it.
    """
    family, writes = family_of(model.shape), world().rank == 0
    copied = {**(kept or {}), **({"tokenizer.json": tokenizer_file} if tokenizer_file else {})}
    source = copied.pop("config.json", None)
    config = family.write_config(model.shape, context, _read_json(source) if source else None)
    dtype = _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), torch.float32)
    try:
        if writes:
            folder.mkdir(parents=True, exist_ok=True)
        family.save(model, folder, dtype)
        if writes:
            _share_as_usual(folder)
            for name, path in copied.items():
                shutil.copyfile(path, folder / name)
            write_atomically(folder / "config.json", json.dumps(config, indent=1))
    except OSError as error:
        raise write_failure(folder, error) from None
    except SafetensorError as error:
        raise Failure(f"cannot write {folder}: {error}", kind=Kind.STORAGE) from None


def _share_as_usual(folder: Path) -> None:
    """safetensors leaves its files private. They get the mode of any new file."""
    (ordinary := folder / ".mode").touch()
    for path in folder.glob("*.safetensors"):
        shutil.copymode(ordinary, path)
    ordinary.unlink()


def _read_json(path: Path) -> Config:
    if not isinstance(table := read_json(path), dict):
        raise UsageError(f"{path}: expected a JSON object")
    return table
