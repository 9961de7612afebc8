# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A model's weights in safetensors files, read and written a piece at a time."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from seatrial.base.errors import UsageError
from seatrial.base.files import write_atomically
from seatrial.distributed.fsdp import whole
from seatrial.distributed.runtime import watchdog, world
from seatrial.models.family import Model
from seatrial.models.weights import fill

StoredName = Callable[[str], str]
"""A parameter's name in the files. For stacked experts it has `{}` in place of the expert's number."""

_FILE_BYTES = 2 << 30


def load_weights(stored_name: StoredName, model: Model, files: list[Path]) -> None:
    try:
        opened = [safe_open(path, "pt") for path in files]
    except SafetensorError as error:
        raise UsageError(f"the weights in {files[0].parent} are damaged: {error}") from None
    homes = {name: file for file in opened for name in file.keys()}  # noqa: SIM118 - not a dict

    def read(key: str, size: torch.Size) -> torch.Tensor:
        value: torch.Tensor | None = homes[key].get_tensor(key) if key in homes else None
        if value is None or value.shape != size:
            raise UsageError(f"the weights in {files[0].parent} have no {key} of size {list(size)}")
        return value

    def value_of(name: str, size: torch.Size) -> torch.Tensor:
        key = stored_name(name)
        if "{}" in key:
            return torch.stack([read(key.format(expert), size[1:]) for expert in range(size[0])])
        return read(key, size)

    fill(model, value_of)


def save_weights(stored_name: StoredName, model: Model, folder: Path, dtype: torch.dtype) -> None:
    """A collective. Rank 0 holds one file's worth of tensors at a time."""
    groups: list[dict[str, torch.Tensor]] = [{}]
    for name, parameter in model.named_parameters():
        if sum(4 * tensor.numel() for tensor in groups[-1].values()) > _FILE_BYTES:
            groups.append({})
        groups[-1][stored_name(name)] = parameter
    writes = world().rank == 0
    homes: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if len(groups) > 1 else "model.safetensors"
        tensors: dict[str, torch.Tensor] = {}
        for key, part in group.items():
            tensor = whole(part)
            tensors |= _unstacked(key, tensor.to("cpu", dtype)) if writes else {}
        homes |= dict.fromkeys(tensors, file)
        if writes:
            with watchdog().busy():
                save_file(tensors, folder / file, {"format": "pt"})
    if writes and len(groups) > 1:
        index = {"metadata": {"total_size": dtype.itemsize * model.shape.parameters}, "weight_map": homes}
        write_atomically(folder / "model.safetensors.index.json", json.dumps(index, indent=1))


def _unstacked(key: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    return {key.format(expert): each.clone() for expert, each in enumerate(tensor)} if "{}" in key else {key: tensor}
