# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""All that seatrial needs to know of a kind of model. `families.py` lists the kinds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from seatrial.base.errors import UsageError
from seatrial.distributed.layout import Layout
from seatrial.spec.preset import Shape

Config = dict[str, Any]
"""A config.json."""
TOKENIZER_KEY = "seatrial_tokenizer"
"""In the config of an export that was trained on bytes, and so has no tokenizer's files."""


class Model(nn.Module):
    """`model(tokens)` gives the logits, and `model(tokens, targets)` the mean loss.

    A target of `IGNORED` adds nothing to the loss. `share` is the part of all ranks' targets that are not ignored.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.compiles_loss = False


@dataclass(frozen=True)
class Parts:
    """The modules that FSDP gathers one at a time. What is in none of them stays gathered for the whole step."""

    blocks: Sequence[nn.Module]
    compiled: Sequence[nn.Module]
    recomputed_selectively: Sequence[nn.Module]
    """torch wants the same operators in both passes there, so none of these may hold a module that FSDP gathers."""
    embedding: nn.Module | None = None
    head: nn.Module | None = None
    experts: Mapping[nn.Module, nn.Module] = field(default_factory=dict)
    """By block. Their weights are stacked, one expert after another."""


@dataclass(frozen=True)
class Split:
    """One kind of parallelism, applied from outside."""

    apply: Callable[[Any, Layout, DeviceMesh], None]
    sizes: Callable[[Shape, int, Layout], dict[str, int]]
    """From the context and the degrees that were asked for: the sizes that its degree must divide, by name."""


Kernels = Literal["plain", "fused", "compiled"]
"""A CPU makes its norms of plain operators, which each keep their input. The compiler works cheap ones out again."""


@dataclass(frozen=True)
class Activations:
    """Numbers kept for the backward pass, for one token on one rank."""

    block: float
    costly: float
    """Of those, the results of products and attention."""
    block_input: float
    has_all_logits: bool = False


@dataclass(frozen=True)
class Surplus:
    """The names of a source's tensors that its model does not load."""

    untrained: list[str]
    """Of another part, such as a vision tower, or no weights at all. An export keeps them."""
    dropped: list[str]
    """Of the part that is trained, which is not the same without them."""


@dataclass(frozen=True)
class Family:
    name: str
    has: Callable[[Shape], bool]
    build: Callable[[Any], Model]
    parts: Callable[[Any], Parts]
    activations: Callable[[Shape, Layout, Kernels], Activations]
    read_config: Callable[[Config], Shape | None]
    """None, if the family cannot stand for that model."""
    write_config: Callable[[Any, int, Config | None], Config]
    """From the shape, the context of training, and the source's config if there is one."""
    initialise: Callable[[Any, int, torch.device, float | None], None]
    """From a seed and the weights' deviation, with values that do not depend on the layout."""
    load: Callable[[Any, list[Path]], None]
    surplus: Callable[[Any, list[Path]], Surplus]
    """From the shape and a source's weights."""
    save: Callable[[Any, Path, torch.dtype, list[Path]], None]
    """Into a folder, under the names that the source's weights have, if there are any."""
    splits: Mapping[str, Split] = field(default_factory=dict)
    """By flag, in the order in which they are applied."""
    features: tuple[str, ...] = ()
    """Of "--fp8" and "pipeline stages"."""
    restore: Callable[[Any], None] | None = None
    """What a model loses on its way from the meta device."""
    starts_at_chance: bool = True
    """Whether the initial weights give a loss near ln(vocabulary)."""

    def require(self, shape: Shape, wanted: str) -> None:
        offered = ["FSDP", *(f"--{flag}" for flag in self.splits), *self.features]
        if wanted not in offered:
            raise UsageError(f"{shape.model_type} runs as {self.name}, without {wanted}. It has: {', '.join(offered)}.")
