# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A few steps with one pipeline stage on each rank give the loss and gradients of one process."""

from seatrial.checks.harness.training import SEED, Split, compare_with_one_process, tiny_shape
from seatrial.checks.harness.trial import Trial
from seatrial.models.llama.stages import Pipeline
from seatrial.results.result import SKIP, Check

ORDER = 90
_MICROBATCHES = 4


def run(trial: Trial) -> list[Check]:
    size = trial.world.size
    if size == 1:
        return [Check("pipeline", SKIP, "one rank makes no pipeline")]
    # 1F1B needs a microbatch for each stage, and the reference would grow with their square.
    pipeline = Pipeline(tiny_shape(layers=size), "1f1b" if size <= _MICROBATCHES else "gpipe", _MICROBATCHES, SEED)
    split = Split(pipeline.model, lambda batch: pipeline.accumulate(batch, 1), data_parallel=False)
    return compare_with_one_process(trial, "pipeline", split, samples=_MICROBATCHES)
