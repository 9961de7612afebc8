# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Filling a Llama's parameters one at a time, with values that do not depend on the layout."""

import zlib
from collections.abc import Callable

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from seatrial.distributed.fsdp import local_part
from seatrial.models.llama.model import Llama
from seatrial.spec.preset import Shape

_DEVIATION = 0.02


def empty_llama(shape: Shape) -> Llama:
    with torch.device("meta"):
        return Llama(shape)


def plain_llama(shape: Shape, seed: int, device: torch.device) -> Llama:
    """The whole model in this process, with the weights that any split of it starts from."""
    model = empty_llama(shape).to_empty(device=device)
    initialise(model, seed, device)
    return model


@torch.no_grad()
def fill(model: torch.nn.Module, value_of: Callable[[str, torch.Size], torch.Tensor]) -> None:
    """Every rank makes each whole tensor and keeps its own part, so nothing is sent."""
    for name, parameter in model.named_parameters():
        value = value_of(name, parameter.shape)
        if isinstance(parameter, DTensor):
            value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
        local_part(parameter).copy_(local_part(value))


def initialise(model: Llama, seed: int, device: torch.device) -> None:
    def value_of(name: str, size: torch.Size) -> torch.Tensor:
        if len(size) == 1:
            return torch.ones(size, device=device)
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        # Logits with a deviation of at most 0.5 keep the first loss near ln(vocabulary) at any width.
        deviation = _DEVIATION if name.startswith("layers") else min(_DEVIATION, 0.5 / size[1] ** 0.5)
        return torch.empty(size, device=device).normal_(0, deviation, generator=generator)

    fill(model, value_of)
