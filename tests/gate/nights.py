# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Benchmarks' results with made-up measures."""

from pathlib import Path

import msgspec

from seatrial.benchmark.records import RULES, Measure, Run
from seatrial.results.result import Check, Result

STEADY = {"throughput": 1000, "loss": 2.0, "peak_memory_bytes": 1 << 30, "startup_seconds": 20, "checkpoint_seconds": 4}


def made_run(name="fsdp", ranks=2, conditions=None, **changes):
    """A measure is one value for three equal repeats, a list, or None to leave it out."""
    changes.setdefault("best_throughput", changes.get("throughput", STEADY["throughput"]))
    measures = {
        measure: msgspec.structs.replace(
            RULES.get(measure, Measure("higher", 0.05)), values=values if isinstance(values, list) else [values] * 3
        )
        for measure, values in (STEADY | changes).items()
        if values is not None
    }
    like = {"flags": "none", "nodes": "1", "ranks a node": str(ranks), "device": "cpu"} | (conditions or {})
    speeds = measures["throughput"].values
    return Run(name, ranks, "PASS", None, len(speeds), like, measures, speeds[0], "tokens/s")


def write_night(folder, runs, day=1, **environment):
    summary = {"runs": msgspec.to_builtins(runs), "environment": environment}
    result = Result("benchmark", [Check(run.title, "PASS", "") for run in runs], summary=summary)
    result.ended = f"2026-03-{day:02}T02:00:00Z"
    Path(folder).mkdir(parents=True)
    Path(folder, "result.json").write_text(result.to_json())
    return str(folder)
