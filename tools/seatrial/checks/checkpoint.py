# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A sharded checkpoint is saved in the run's folder, and loads into another layout unchanged. Reports
the speed of both.
"""

import shutil
import time
from dataclasses import replace

import torch

from seatrial.base.console import size_text, some
from seatrial.checks.harness.training import SEED
from seatrial.checks.harness.trial import Trial
from seatrial.distributed.layout import Layout
from seatrial.distributed.runtime import barrier, gather
from seatrial.models.llama.parallel import sharded_llama
from seatrial.models.llama.weights import initialise, plain_llama
from seatrial.results.result import FAIL, WARN, Check
from seatrial.spec.preset import Shape
from seatrial.training.checkpointer import Checkpointer

ORDER = 100


def run(trial: Trial) -> list[Check]:
    world, width = trial.world, 512 if trial.on_cpu else 2048
    shape = Shape(
        vocab_size=2048, hidden_width=width, num_layers=4, num_heads=8, intermediate_size=2 * width
    ).completed()
    sharded = sharded_llama(shape, Layout(shards=world.size))
    initialise(sharded, SEED, world.device)
    folder = trial.folder / "checkpoint-check"
    saver = Checkpointer(folder, sharded, torch.optim.SGD(sharded.parameters()), warn=lambda _text: None)
    began = time.perf_counter()
    saver.save(1)
    saver.wait()
    speeds = {"save GB/s": 4 * shape.parameters / (time.perf_counter() - began) / 1e9}
    check = _reshard(trial, shape, saver, speeds) if saver.shared else _own_shards(saver)
    saver.close()
    if world.local_rank == 0:
        shutil.rmtree(folder, ignore_errors=True)
    barrier()
    return [replace(check, speeds=speeds)]


def _reshard(trial: Trial, shape: Shape, saver: Checkpointer, speeds: dict[str, float]) -> Check:
    """Into the layout furthest from the saved one: every rank loads the whole model."""
    loaded, expected = (plain_llama(shape, seed, trial.world.device) for seed in (SEED + 1, SEED))
    loader = Checkpointer(saver.folder, loaded, torch.optim.SGD(loaded.parameters()))
    began = time.perf_counter()
    loader.load()
    speeds["load GB/s"] = 4 * shape.parameters / (time.perf_counter() - began) / 1e9
    loader.close()
    same = gather(
        all(
            torch.equal(trial.faults.tamper(one), other)
            for one, other in zip(loaded.parameters(), expected.parameters(), strict=True)
        )
    )
    good = (
        f"{size_text(4 * shape.parameters)} saved at {speeds['save GB/s']:.3g} GB/s, and resharded at"
        f" {speeds['load GB/s']:.3g} GB/s a rank"
    )
    return trial.verdict(
        "checkpoint",
        (rank for rank, fine in enumerate(same) if not fine),
        good,
        "what was loaded is not what was saved",
    )


def _own_shards(saver: Checkpointer) -> Check:
    check = saver.verify(1)
    detail = f"{some(saver.strangers)} cannot see rank 0's files in {saver.folder}, so no job can resume from there"
    return check if check.status == FAIL else Check("checkpoint", WARN, detail, saver.strangers)
