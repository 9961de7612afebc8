# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`training.llama.session`, as the case scripts of release 0.1.0 use it."""

import torch

from seatrial.data.text import Batches
from seatrial.kit.llama.fitting import fit_flags_to_device
from seatrial.kit.llama.steps import print_step
from seatrial.kit.llama.text import open_data, validation_loss
from seatrial.released.run import Run
from seatrial.training.resumption import load_newest as resume

__all__ = ["fit_flags_to_device", "open_data", "print_step", "resume", "validate"]


def validate(run: Run, model: torch.nn.Module, batches: Batches, step: int) -> dict[str, float]:
    return validation_loss(run, run.args, model, batches, step)
