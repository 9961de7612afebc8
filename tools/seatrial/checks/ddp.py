# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A few steps with DistributedDataParallel give the loss and gradients of one process."""

from seatrial.checks.harness.training import SEED, Split, compare_with_one_process, stepper, tiny_shape
from seatrial.checks.harness.trial import Trial
from seatrial.distributed import wrap_model_for_ddp
from seatrial.models.llama.weights import plain_llama
from seatrial.results.result import Check

ORDER = 60


def run(trial: Trial) -> list[Check]:
    model = plain_llama(tiny_shape(), SEED, trial.world.device)
    return compare_with_one_process(trial, "ddp", Split(model, stepper(wrap_model_for_ddp(model))))
