# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A sharded checkpoint in the run's folder, and the file system's speed."""

from dataclasses import replace

import msgspec

from seatrial.acceptance.orders import Order
from seatrial.acceptance.speeds import against_floors
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.base.console import size_text, some
from seatrial.results.findings import Component, Finding, judged
from seatrial.results.result import WARN, Check


class Stored(msgspec.Struct, frozen=True):
    size: int
    save_seconds: float
    load_seconds: float | None
    """None where the hosts do not share the folder."""
    intact: bool
    strangers: list[str]
    """The hosts that cannot see rank 0's files."""
    damage: str = ""


class Store(Order[Stored], frozen=True):
    probe = "checkpoint"
    answer = Stored
    folder: str


def run(trial: Trial) -> list[Check]:
    # Where each node has a launcher, each has its own working folder, as the job's ranks will.
    folder = trial.folder if trial.session and trial.session.placement.peers else trial.folder.resolve()
    (outcome,) = trial.together(Store(str(folder / "checkpoint-check")))
    ranks, first = outcome.answers, outcome.answers[0]
    speeds = {"save GB/s": first.size / 1e9 / max(each.save_seconds for each in ranks)}
    wrong = [seat for seat, each in zip(outcome.seats, ranks, strict=True) if not each.intact]
    findings = trial.blame_together(wrong, outcome.seats, "what was loaded differs", "what was saved") if wrong else []
    if first.damage:
        findings = [Finding(Component.FLEET, "the file system", first.damage, "what was saved", "Tell its admins.")]
    if first.strangers and not findings:
        detail = f"{some(first.strangers)} cannot see rank 0's files in {trial.folder}, so no job can resume from there"
        # If no other host sees them, the folder is local everywhere, or the odd one out is rank 0's.
        named = first.strangers if len(first.strangers) < len(trial.hosts) - 1 else []
        return [Check("checkpoint", WARN, detail, named, speeds)]
    if findings:
        return [judged("checkpoint", findings, "", speeds=speeds)]
    speeds["load GB/s"] = first.size / 1e9 / max(each.load_seconds or 0 for each in ranks)
    save, load = speeds.values()
    good = f"{size_text(first.size)} saved at {save:.3g} GB/s, and resharded at {load:.3g} GB/s a rank"
    check = judged("checkpoint", [], good, speeds=speeds)
    floors = {"save GB/s": trial.floor("save_bandwidth"), "load GB/s": trial.floor("load_bandwidth")}
    if trial.plan.is_quick:
        return [check]
    return [check, replace(against_floors("storage speed", good, speeds, floors), speeds={})]


CHECKPOINT = Procedure(
    "checkpoint",
    "A sharded checkpoint is saved in the run's folder, and loads into another layout unchanged. Reports the speed of"
    " both.",
    run,
    Stage.WHOLE,
    ("checkpoint",),
)
