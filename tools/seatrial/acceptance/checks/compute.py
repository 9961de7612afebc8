# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Every device alone under sustained load: are all its results right, and does it keep its speed?"""

import collections
import functools
import statistics
from collections.abc import Hashable, Sequence

import msgspec

from seatrial.acceptance.orders import Order, Seat
from seatrial.acceptance.peers import Sample
from seatrial.acceptance.speeds import Look, Measure, look_until_sure
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.base.console import some
from seatrial.results.findings import Finding, judged
from seatrial.results.result import Check

CPU_TIME = "CPU seconds a second"
MEMORY = "GB/s of memory"
_FLOOR_KEYS = {MEMORY: "memory_bandwidth"} | {f"{name} TFLOP/s": f"{name}_tflops" for name in ("fp32", "bf16", "fp16")}
# Relative to the same sums in fp64. Rounding stays below a fifth of these.
_ROUNDING = {"fp32": 1e-5, "bf16": 3e-2, "fp16": 5e-3, "exact": 0.0}
_MARGIN_OF_A_CPUS_SPEED = 0.16  # It depends on what the neighbouring cores do, which its share of time does not.
_WINDOWS, _QUICK_WINDOWS = 12, 3


class Work(msgspec.Struct, frozen=True):
    """One operator, called again and again on the same input."""

    precision: str
    calls: int
    unsteady: int
    """Results that differ from the first, in any bit."""
    digest: str
    error: float


class Loaded(msgspec.Struct, frozen=True):
    works: dict[str, Work]
    speeds: dict[str, list[float]]
    """In each window."""
    burst: float
    """The best TFLOP/s of a few products. Stored baselines hold it, and no host is judged by it."""


class Load(Order[Loaded], frozen=True):
    probe = "load"
    answer = Loaded
    seconds: float
    windows: int


def run(trial: Trial) -> list[Check]:
    seconds = trial.plan.look_seconds(trial.end - trial.crew.now() - trial.fleet.join_pair)
    order = Load(seconds, _QUICK_WINDOWS if trial.plan.is_quick else _WINDOWS)
    findings: dict[str, Finding] = {}
    verified: list[int] = []
    bursts: list[float] = []
    failed: set[str] = set()

    def look() -> Look:
        seats = [seat for seat in trial.seats if seat.host not in failed]
        answers, mishaps = trial.alone(order, order.seconds + trial.fleet.join_pair, seats)
        failed.update(host for each in mishaps for host in each.hosts)
        for finding in (*mishaps, *judge_values(trial, answers)):
            findings.setdefault(finding.subject, finding)
        verified.append(sum(work.calls for answer in answers.values() for work in answer.works.values()))
        bursts.extend(answer.burst for answer in answers.values())
        return samples_of(answers, with_worst=not trial.plan.is_quick)

    judgement = look_until_sure(trial, look)
    values = judged(
        "compute", list(findings.values()), f"all {sum(verified):,} results of {len(trial.seats)} ranks are right"
    )
    if not bursts:
        return [values]
    return [values, *judgement.checks(trial, "compute speed", {"median TFLOP/s": statistics.median(bursts)})]


def judge_values(trial: Trial, answers: dict[Seat, Loaded]) -> list[Finding]:
    faults: dict[Seat, list[str]] = collections.defaultdict(list)
    shared = []
    for name in dict.fromkeys(name for answer in answers.values() for name in answer.works):
        works = {seat: answer.works[name] for seat, answer in answers.items() if name in answer.works}
        votes = [(trial.stations[seat].kind, work.digest, work.error) for seat, work in works.items()]
        wrong, ayes = (
            set(wrong_ranks(votes, _ROUNDING[next(iter(works.values())).precision])),
            collections.Counter(votes),
        )
        kinds = collections.Counter(kind for kind, _, _ in votes)
        for index, (seat, work) in enumerate(works.items()):
            if work.unsteady:
                faults[seat].append(f"{work.unsteady:,} of {work.calls:,} results of {name} differ from its first")
            elif index in wrong and ayes[votes[index]] > max(1, kinds[votes[index][0]] / 2):
                shared.append(f"{name} is off by {work.error:.1e}")  # Faulty devices do not agree bit for bit.
            elif index in wrong:
                faults[seat].append(f"{name} differs from the majority's or the exact result (by {work.error:.1e})")
    action = "It corrupts data in silence: drain the host, and have the device replaced."
    own = trial.blame({seat: some(what, 2) for seat, what in faults.items()}, len(answers), "the same bits", action)
    alike = trial.blame_together((), tuple(answers), some(dict.fromkeys(shared), 2), "only rounding") if shared else []
    return own + alike


def wrong_ranks(answers: Sequence[tuple[Hashable, str, float]], rounding: float = _ROUNDING["fp32"]) -> list[int]:
    """By kind, digest and error. Only like devices agree bit for bit; with no majority, the error decides."""
    votes: dict[Hashable, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for kind, digest, _ in answers:
        votes[kind][digest] += 1
    majority = {
        kind: digest for kind, count in votes.items() for digest, ayes in count.items() if 2 * ayes > count.total()
    }
    return [
        rank
        for rank, (kind, digest, error) in enumerate(answers)
        if error > rounding or majority.get(kind, digest) != digest
    ]


def samples_of(answers: dict[Seat, Loaded], *, with_worst: bool) -> Look:
    look: dict[Measure, dict[Seat, Sample]] = collections.defaultdict(dict)
    for is_worst in (False, True) if with_worst else (False,):
        for seat, answer in answers.items():
            for name, windows in answer.speeds.items():
                look[_measure(name, is_worst)][seat] = _worst_third(windows) if is_worst else Sample.mean_of(windows)
    return look


def _worst_third(windows: list[float]) -> Sample:
    """Heat shows late, and a mean over the whole look would thin it out."""
    size = len(windows) // 3
    worst = min(sum(windows[start : start + size]) for start in range(0, len(windows) - size + 1, size)) / size
    return Sample(worst, Sample.mean_of(windows).noise * 3**0.5)


@functools.cache
def _measure(name: str, is_worst: bool) -> Measure:
    action = (
        "Look for a CPU quota, and for other work on its cores."
        if name == CPU_TIME
        else "Check its cooling, its power limit and its clocks, and what else runs on it."
    )
    key = _FLOOR_KEYS.get(name)
    return Measure(
        f"{name} in its worst third" if is_worst else name,
        action,
        lambda trial, station: trial.floor(key, station) if key else None,
        least_margin_on_cpu=0.0 if name == CPU_TIME else _MARGIN_OF_A_CPUS_SPEED,
        in_summary=not is_worst,
    )


COMPUTE = Procedure(
    "compute",
    "Every device runs products and a training step's other operators in each dtype, for a sustained time. Every"
    " result is verified. Names a device that is wrong even once, and one that is slow or slows down.",
    run,
    Stage.PARTS,
    ("load",),
)
