# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""How a rank's throughput holds up as a run grows."""

import math
from collections.abc import Sequence

from seatrial.benchmark.records import Run
from seatrial.results.result import PASS


def curves(runs: Sequence[Run]) -> list[list[Run]]:
    """Each benchmark's runs of one model, smallest first, where there are several. A pipeline may deepen its model."""
    groups: list[list[Run]] = []
    for run in sorted((run for run in runs if run.verdict == PASS and run.throughput), key=lambda run: run.ranks):
        like = next((group for group in groups if group[0].name == run.name and _is_same_model(group[0], run)), None)
        if like is None:
            groups.append([run])
        else:
            like.append(run)
    return [group for group in groups if len(group) > 1]


def efficiency(run: Run, base: Run) -> float:
    return ((run.throughput or 0) / run.ranks) / ((base.throughput or math.inf) / base.ranks)


def note_efficiencies(runs: Sequence[Run]) -> None:
    for base, *larger in curves(runs):
        for run in larger:
            run.efficiency = efficiency(run, base)


def scaling_text(run: Run, runs: Sequence[Run]) -> str:
    for base, *larger in curves(runs):
        if run is base:
            return "base"
        if any(run is each for each in larger):
            return f"{efficiency(run, base):.0%} of x{base.ranks}"
    has_others = any(
        each.name == run.name and each.verdict == PASS and each.throughput and each is not run for each in runs
    )
    return "another model" if run.throughput and has_others and run.verdict == PASS else "-"


def _is_same_model(one: Run, other: Run) -> bool:
    return math.isclose(one.flops_per_token or 0, other.flops_per_token or 0, rel_tol=1e-6)
