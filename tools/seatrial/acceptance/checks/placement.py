# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A distributed step that is split between the CPU and the accelerator."""

import msgspec

from seatrial.acceptance.checks.parity import tolerance
from seatrial.acceptance.orders import Order
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.base.console import some
from seatrial.results.findings import judged
from seatrial.results.result import Check


class Placed(msgspec.Struct, frozen=True):
    misplaced: list[str]
    own_error: float
    """Of this rank's gradients, before they were averaged."""
    reduced_error: float


class MixedStep(Order[Placed], frozen=True):
    probe = "placement"
    answer = Placed


def run(trial: Trial) -> list[Check]:
    (outcome,) = trial.together(MixedStep())
    ranks, limit = dict(zip(outcome.seats, outcome.answers, strict=True)), tolerance(trial)
    worst = max(max(each.own_error, each.reduced_error) for each in outcome.answers)
    findings = []
    if astray := [seat for seat, each in ranks.items() if each.misplaced]:
        findings = trial.blame_together(astray, outcome.seats, some(ranks[astray[0]].misplaced), "each in its place")
    elif worst > limit:
        wrong = [seat for seat, each in ranks.items() if each.own_error > limit]
        wrong = wrong or [seat for seat, each in ranks.items() if each.reduced_error > limit]
        findings = trial.blame_together(
            wrong, outcome.seats, f"the gradients are off by {worst:.1e}", f"at most {limit:g}"
        )
    check = judged("placement", findings, f"the gradients are within {worst:.1e} of the reference")
    mixed = Check.not_applicable("placement mixed", "there is no accelerator, so all parts ran on the CPU")
    return [check, mixed] if trial.on_cpu else [check]


PLACEMENT = Procedure(
    "placement",
    "A distributed step in which some parameters, activations and collectives stay on the CPU while the rest are on the"
    " accelerator. Every tensor must be where it belongs, and the gradients must be right.",
    run,
    Stage.WHOLE,
    ("placement",),
)
