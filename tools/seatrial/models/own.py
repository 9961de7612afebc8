# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A model of the user's own: any module that turns tokens into logits, under FSDP alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import msgspec
import torch
from torch import nn

from seatrial.base.errors import UsageError
from seatrial.distributed.device import CPU
from seatrial.distributed.fsdp import listed_modules
from seatrial.models.counted import CountedShape
from seatrial.models.family import Family, Model, Parts
from seatrial.models.llama.family import activations
from seatrial.models.loss import whole_cross_entropy
from seatrial.spec.preset import Shape

Maker = Callable[[Shape], nn.Module]


class OwnShape(CountedShape, frozen=True, kw_only=True):
    make: Maker
    seed: int

    @classmethod
    def of(cls, make: Maker, sizes: Shape, seed: int) -> "OwnShape":
        with torch.device("meta"):
            model = make(sizes)
        # A table that only an embedding has is looked up, and not multiplied with.
        layers = (module for module in model.modules() if not isinstance(module, nn.Embedding))
        multiplied = {each for module in layers for each in module.parameters(recurse=False)}
        fields: dict[str, Any] = msgspec.structs.asdict(sizes) | {"model_type": type(model).__name__}
        return cls(
            **fields,
            make=make,
            seed=seed,
            counted=_size(model),
            largest_block=max(map(_size, listed_modules(model)), default=0),
            multiplied=sum(each.numel() for each in multiplied),
        )

    @property
    def identity(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*Shape.__struct_fields__, "parameters")}

    def flops_per_token(self, context: int) -> int:
        """Without attention's scores, which it may not have."""
        return 6 * self.multiplied


class OwnModel(Model):
    def __init__(self, shape: OwnShape) -> None:
        super().__init__(shape)
        # Only its constructor knows its first weights and its buffers, so each rank runs it, with the same seed.
        with CPU, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(shape.seed)
            self.inner = shape.make(shape)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor | None = None, *, share: float = 1) -> torch.Tensor:
        logits: torch.Tensor = self.inner(tokens)
        return logits if targets is None else whole_cross_entropy(logits, targets) / share


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _parts(model: OwnModel) -> Parts:
    blocks = list(listed_modules(model))
    return Parts(blocks, blocks, blocks)


def refuse_exchange(*_: object) -> NoReturn:
    raise UsageError("--init_from and --export_to are for models that transformers knows, and not for one of your own")


OWN = Family(
    name="a model of your own",
    has=lambda shape: isinstance(shape, OwnShape),
    build=OwnModel,
    parts=_parts,
    activations=lambda shape, layout, _: replace(activations(shape, layout, "plain"), has_all_logits=True),
    read_config=lambda _config: None,
    write_config=refuse_exchange,
    initialise=lambda *_: None,  # Its constructor has.
    load=refuse_exchange,
    surplus=refuse_exchange,
    save=refuse_exchange,
    features=("--fp8",),
    starts_at_chance=False,
)
