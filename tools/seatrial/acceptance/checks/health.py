# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What the GPUs went through while the other checks loaded them."""

from seatrial.acceptance.health.judge import judge_watched
from seatrial.acceptance.health.record import Watched
from seatrial.acceptance.orders import Order, Seat
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.base.console import some
from seatrial.results.findings import judged
from seatrial.results.result import SKIP, Check

_NAME = "gpu under load"


class AskWatcher(Order[Watched | None], frozen=True):
    probe = "health"
    answer = Watched | None

    seconds: float


def run(trial: Trial) -> list[Check]:
    if trial.on_cpu:
        return [Check.not_applicable(_NAME, "the load was on the CPUs")]
    # Hosts that have failed are asked too: this is where their cause shows.
    seats = [Seat(host) for host in trial.crew.hosts]
    answers, mishaps = trial.alone(AskWatcher(trial.patience), trial.fleet.join_pair + 2, seats)
    watched = {seat.host: each for seat, each in answers.items() if each}
    checks = judge_watched(watched) if watched else []
    if blind := [seat.host for seat in answers if seat.host not in watched]:
        checks.append(Check("gpu watch", SKIP, f"no maker's library or tool is installed on {some(blind)}"))
    return checks + ([judged("health", mishaps, "")] if mishaps else [])


HEALTH = Procedure(
    "health",
    "While the other checks ran, no GPU was throttled, counted errors on its links or raised a fault.",
    run,
    Stage.AFTERWARDS,
    ("health",),
    in_test=False,
)
