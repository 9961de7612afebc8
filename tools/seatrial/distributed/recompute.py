# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Activation checkpointing: what the backward pass works out again, so that it need not be kept."""

import functools
from typing import Any

from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from seatrial.base.errors import unknown
from seatrial.spec.preset import Recompute

# By name, since each device and each version of torch has attention kernels of its own.
_COSTLY = ("mm", "addmm", "_scaled_mm", "_grouped_mm", "_linear_pointwise", "_scaled_dot_product_")


def recompute(block: nn.Module, how: Recompute) -> None:
    """All of the block, or with "selective" all but its matrix products and attention."""
    if isinstance(how, str) and how != "selective":
        raise unknown("kind of activation checkpointing", how, ["selective"])
    if how:
        contexts = functools.partial(create_selective_checkpoint_contexts, _keep_what_is_costly)
        options = {"context_fn": contexts} if how == "selective" else {}
        # Replacing `forward`, unlike wrapping the module, leaves the parameters' names alone.
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, **options)


def _keep_what_is_costly(_context: Any, operator: Any, *_arguments: Any, **_options: Any) -> CheckpointPolicy:
    is_costly = operator.__name__.startswith(_COSTLY)
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.PREFER_RECOMPUTE
