# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Patterns written over a device's memory, and read back."""

import msgspec

from seatrial.acceptance.orders import Order
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.base.console import size_text
from seatrial.results.findings import judged
from seatrial.results.result import Check


class Covered(msgspec.Struct, frozen=True):
    size: int
    wrong_words: int


class Patterns(Order[Covered], frozen=True):
    probe = "patterns"
    answer = Covered


def run(trial: Trial) -> list[Check]:
    answers, findings = trial.alone(Patterns(), 10)
    faults = {seat: f"{each.wrong_words} words read back wrong" for seat, each in answers.items() if each.wrong_words}
    findings += trial.blame(faults, len(answers), "none", "Drain the host, and have its memory replaced.")
    least = min((each.size for each in answers.values()), default=0)
    return [judged("patterns", findings, f"three patterns hold, in at least {size_text(least)} of each rank's memory")]


PATTERNS = Procedure(
    "patterns",
    "Patterns that are written over most of each accelerator's memory, or some of a CPU's, read back unchanged.",
    run,
    Stage.PARTS,
    ("patterns",),
    in_test=False,
)
