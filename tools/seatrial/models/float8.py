# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The blocks' matrix products in float8, through torchao. Weights, gradients and checkpoints stay as they are."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import nn

from seatrial.base.errors import UsageError, import_extra
from seatrial.distributed.device import CPU

Float8 = bool | Literal["emulate"]
_ALIGNMENT = 16


def multiply_in_float8(blocks: Sequence[nn.Module], how: Float8) -> None:
    float8 = import_extra("torchao.float8", "fp8")
    layers = [module for block in blocks for module in block.modules() if isinstance(module, nn.Linear)]
    if not any(map(_is_aligned, layers)):
        raise UsageError(f"--fp8: this model has no linear layer whose sizes are multiples of {_ALIGNMENT}")
    config = float8.Float8LinearConfig(emulate=how == "emulate", pad_inner_dim=True)
    for block in blocks:
        float8.convert_to_float8_training(block, config=config, module_filter_fn=lambda layer, _: _is_aligned(layer))


def has_float8(device: torch.device) -> bool:
    """By trying it, which holds for every vendor. On a CPU, torch only emulates it."""
    if device == CPU:
        return False
    block = nn.Sequential(nn.Linear(_ALIGNMENT, _ALIGNMENT, bias=False, device=device, dtype=torch.bfloat16))
    multiply_in_float8([block], True)
    try:
        block(torch.ones(_ALIGNMENT, _ALIGNMENT, device=device, dtype=torch.bfloat16))
    except RuntimeError:
        return False
    return True


def _is_aligned(layer: nn.Linear) -> bool:
    return layer.in_features % _ALIGNMENT == layer.out_features % _ALIGNMENT == 0
