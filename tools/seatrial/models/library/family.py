# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Whatever our own families cannot stand for, under FSDP alone."""

import json
from dataclasses import replace

from seatrial.distributed.fsdp import listed_modules
from seatrial.models.family import Config, Family, Parts
from seatrial.models.library import weights
from seatrial.models.library.model import LibraryModel
from seatrial.models.library.shape import LibraryShape, meta_model, read_config
from seatrial.models.llama.family import activations


def _parts(model: LibraryModel) -> Parts:
    """The embedding and the head stay with the root, since some models use them outside their calls."""
    blocks = list(listed_modules(model))
    return Parts(blocks, blocks, blocks)


def _write_config(shape: LibraryShape, _context: int, source: Config | None) -> Config:
    """A source's context stays: it may be the size of a table of positions."""
    if source:
        return dict(json.loads(shape.config))  # With what the flags have changed.
    twin = meta_model(shape.config)
    written: Config = json.loads(twin.config.to_json_string())
    return written | {"architectures": [type(twin).__name__], "dtype": "float32", "use_cache": True}


LIBRARY = Family(
    name="a model of transformers",
    has=lambda shape: isinstance(shape, LibraryShape),
    build=LibraryModel,
    parts=_parts,
    # Its models write their norms out in plain operators.
    activations=lambda shape, layout, _: replace(activations(shape, layout, "plain"), has_all_logits=True),
    read_config=read_config,
    write_config=_write_config,
    initialise=weights.initialise,
    load=weights.load,
    surplus=weights.surplus,
    save=weights.save,
    features=("--fp8",),
    restore=weights.restore,
    starts_at_chance=False,
)
