# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""From what each rank measured to a row of the metrics. Rank 0 works it out."""

from typing import NamedTuple

import torch

from seatrial.distributed.device import CPU
from seatrial.results import metrics as metrics_file
from seatrial.results.metrics import Row


class Interval(NamedTuple):
    """One rank's time and work since the last row."""

    seconds: float
    """Without evaluation."""
    data_seconds: float
    checkpoint_seconds: float
    samples: float
    tokens: float
    flops: float
    peak_memory: float


def spread(by_rank: list[dict[str, float]]) -> Row:
    """Each metric's mean, least and greatest."""
    row: Row = {}
    for name in dict.fromkeys(name for values in by_rank for name in values):
        column = _tensor([values[name] for values in by_rank if name in values])
        row |= {name: column.mean().item(), f"{name}_min": column.min().item(), f"{name}_max": column.max().item()}
    return row


def speed(intervals: list[Interval], steps: int, peak_flops: float | None) -> Row:
    ranks = dict(zip(Interval._fields, _tensor(intervals).T, strict=True))
    seconds = ranks["seconds"].max().item()
    data, checkpoint = ranks["data_seconds"].mean().item(), ranks["checkpoint_seconds"].mean().item()
    row: Row = {}
    for name in ("samples", "tokens"):
        if ranks[name].any():
            row[f"{name}_per_second"] = ranks[name].sum().item() / seconds
    if peak_flops and ranks["flops"].any():
        row["mfu"] = ranks["flops"].mean().item() / seconds / peak_flops
    a_step = {name: (ranks[name] / steps).round(decimals=6).tolist() for name in ("seconds", "data_seconds")}
    return row | {
        "step_seconds": seconds / steps,
        "data_seconds": data / steps,
        # A host that runs ahead of its device may read data for longer than the device takes over a step.
        "compute_seconds": max(0.0, seconds - data - checkpoint) / steps,
        "checkpoint_seconds": checkpoint / steps,
        **metrics_file.by_rank(a_step["seconds"], a_step["data_seconds"]),
        "peak_memory_bytes": int(ranks["peak_memory"].max()),
    }


def _tensor(numbers: list[float] | list[Interval]) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device=CPU)
