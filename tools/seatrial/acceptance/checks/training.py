# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A short real training run, sized for the device."""

import statistics

import msgspec

from seatrial.acceptance.orders import Order
from seatrial.acceptance.speeds import against_floors
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.results.findings import judged
from seatrial.results.result import Check


class Trained(msgspec.Struct, frozen=True):
    parameters: int
    losses: list[float | None]
    """None stands for NaN."""
    tokens_per_second: float
    """Of this rank."""
    mfu: float
    mfu_basis: str


class Train(Order[Trained], frozen=True):
    probe = "training"
    answer = Trained
    seconds: float
    shards: int


def run(trial: Trial) -> list[Check]:
    # Shards inside each host and replicas across them, as a model of this size is trained.
    shards = trial.crew.per_node if len(trial.seats) > trial.crew.per_node > 1 else min(len(trial.seats), 8)
    order = Train(trial.plan.training_seconds, shards if len(trial.seats) % shards == 0 else 1)
    (outcome,) = trial.together(order, order.seconds)
    ranks, slowest = outcome.answers, min(outcome.answers, key=lambda each: each.tokens_per_second)
    means = [
        statistics.fmean(loss or 0.0 for loss in step) for step in zip(*(each.losses for each in ranks), strict=True)
    ]
    trend = f"the loss went from {means[0]:.3f} to {means[-1]:.3f} in {len(means)} steps"
    findings = []
    if steps := [each.losses.index(None) for each in ranks if None in each.losses]:
        origins = [seat for seat, each in zip(outcome.seats, ranks, strict=True) if each.losses[min(steps)] is None]
        findings = trial.blame_together(origins, outcome.seats, f"the loss is NaN at step {min(steps) + 1}", "a number")
    elif means[-1] >= means[0]:
        findings = trial.blame_together((), outcome.seats, trend, "it to fall")
    speeds = {"tokens/s": slowest.tokens_per_second * len(ranks), "MFU": slowest.mfu}
    good = f"{speeds['tokens/s']:,.0f} tokens/s, MFU {slowest.mfu:.1%} of the {slowest.mfu_basis}"
    floors = {"tokens/s": trial.floor("tokens_per_second"), "MFU": trial.floor("mfu")}
    return [
        judged("training", findings, f"a Llama of {slowest.parameters:,} parameters: {trend}"),
        against_floors("training speed", good, speeds, floors),
    ]


TRAINING = Procedure(
    "training",
    "A Llama that is sized for the device trains under FSDP2, and its loss falls. Reports tokens/s and MFU.",
    run,
    Stage.WHOLE,
    ("training",),
    in_test=False,
)
