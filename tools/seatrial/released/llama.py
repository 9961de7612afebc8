# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`training.llama.parallel`, `settings` and `weights`, as the case scripts of release 0.1.0 use them."""

import argparse

from seatrial.base.errors import UsageError
from seatrial.kit.llama import resolution
from seatrial.kit.llama.flags import add_fsdp_flags, add_llama_flags
from seatrial.models.build import empty_model as empty_llama
from seatrial.models.build import initialise
from seatrial.models.build import plain_model as plain_llama
from seatrial.models.build import sharded_model as sharded_llama
from seatrial.models.families import family_of
from seatrial.models.llama.family import LLAMA
from seatrial.models.llama.tensor_parallel import tensor_parallel_plan
from seatrial.models.weights import fill
from seatrial.spec.preset import Shape

__all__ = [
    "add_fsdp_flags",
    "add_llama_flags",
    "empty_llama",
    "fill",
    "initialise",
    "plain_llama",
    "resolve",
    "sharded_llama",
    "tensor_parallel_plan",
]
_NEWER_FLAGS = {"cp": 1, "ep": 1, "fp8": False, "initializer_range": None, "device_memory": None}


def resolve(args: argparse.Namespace) -> Shape:
    """Refuses what those scripts would parse and then ignore."""
    shape = resolution.resolve(args)
    newer = [f"--{name}" for name, default in _NEWER_FLAGS.items() if getattr(args, name, default) != default]
    if newer := newer + [shape.model_type] * (family_of(shape) is not LLAMA):
        raise UsageError(f"this script is a copy from release 0.1.0, which has no {newer[0]}. Copy the current one.")
    for name, as_it_was in (("activation_checkpointing", True), ("compile", False)):
        if getattr(args, name, None) == "auto":
            setattr(args, name, as_it_was)
    return shape
