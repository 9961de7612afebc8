# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Every rank multiplies the same seeded matrices. Names a rank whose result differs from the
majority's, and one that is much slower than the median.
"""

import collections
import statistics
from dataclasses import replace

import torch

from seatrial.checks.harness.trial import Trial
from seatrial.distributed.device import device_name
from seatrial.distributed.runtime import barrier, gather
from seatrial.models.parity import relative_error
from seatrial.results.result import WARN, Check
from seatrial.training.verdicts import digest

ORDER = 40
# Rounding in an fp32 product of this size stays below 2e-6.
_ROUNDING = 1e-5
_SLIGHTLY_WRONG = 1.0001
# CPUs are shared with the rest of the machine, and vary far more.
_SLOWER_ON_CPU, _SLOWER_ON_ACCELERATOR = 2.5, 1.2
_LOOKS = 4
_EXACT_ROWS = 32


def run(trial: Trial) -> list[Check]:
    size, device = 384 if trial.on_cpu else 8192, trial.world.device
    left, right = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0))
    exact = left[:_EXACT_ROWS].double() @ right.double()
    left, right = left.to(device), right.to(device)
    result = trial.faults.tamper(left @ right, _SLIGHTLY_WRONG)
    kind = (device_name(device), torch.get_num_threads() if trial.on_cpu else 0)
    answers = gather((kind, digest([result]), relative_error(result[:_EXACT_ROWS], exact)))
    detail = (
        "the product differs from the majority's or the exact one (error up to"
        f" {max(error for *_, error in answers):.1e})"
    )
    correct = trial.verdict("compute", wrong_ranks(answers), f"all {len(answers)} ranks get the right product", detail)

    if not trial.on_cpu:  # Training runs on the matrix units, which fp32 leaves idle.
        left, right = left.bfloat16(), right.bfloat16()
    factor, best = _SLOWER_ON_CPU if trial.on_cpu else _SLOWER_ON_ACCELERATOR, float("inf")
    for _ in range(_LOOKS):  # A straggler must be slow at every look.
        barrier()
        best = min(best, *trial.time(lambda: left @ right, 20))
        seconds = gather(best)
        usual = statistics.median_low(seconds)
        if not (slow := [rank for rank, each in enumerate(seconds) if each > factor * usual]):
            break
    teraflops = [2 * size**3 / each / 1e12 for each in seconds]
    good = f"median {statistics.median(teraflops):.3g} TFLOP/s, slowest {min(teraflops):.3g}"
    speed = trial.verdict(
        "compute speed", slow, good, f"up to {max(seconds) / usual:.1f} times slower than the median", WARN
    )
    return [
        correct,
        replace(speed, speeds={"median TFLOP/s": statistics.median(teraflops)}, data={"teraflops": teraflops}),
    ]


def wrong_ranks(answers: list[tuple[tuple[str, int], str, float]]) -> list[int]:
    """Only like devices agree bit for bit. Where there is no majority, the exact rows decide."""
    votes: dict[object, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for kind, result, _ in answers:
        votes[kind][result] += 1
    majority = {
        kind: result for kind, count in votes.items() for result, ayes in count.items() if 2 * ayes > count.total()
    }
    return [
        rank
        for rank, (kind, result, error) in enumerate(answers)
        if error > _ROUNDING or majority.get(kind, result) != result
    ]
