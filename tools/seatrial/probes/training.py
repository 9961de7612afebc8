# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Trains a Llama on one random batch a rank, which it can only learn by heart."""

import contextlib
import math
import statistics
import time

import torch

from seatrial.acceptance.checks.training import Train, Trained
from seatrial.distributed.device import has_native_bf16, memory_for_rank
from seatrial.distributed.layout import Layout
from seatrial.distributed.reductions import clip_grad_norm_
from seatrial.distributed.runtime import from_rank_zero, reduced, watchdog
from seatrial.models.build import initialise, sharded_model, why_not_compiled
from seatrial.probes.bench import Bench, seeded
from seatrial.spec.preset import Shape
from seatrial.training.peak import peak_flops

_FEWEST_STEPS = 4
_GIB = 1 << 30


def measure(bench: Bench, request: Train) -> Trained:
    world = bench.world
    bf16 = reduced(all, has_native_bf16(world.device))
    room = reduced(min, memory_for_rank(world.device, world.local_size))
    shape, batch, context = _sized_for(bench.on_cpu, room)
    uncompiled = None if bench.on_cpu else why_not_compiled()  # As the FSDP case does for the published models.
    compiled = not bench.on_cpu and not uncompiled
    layout = Layout(world.size // request.shards, request.shards)
    model = sharded_model(shape, layout, bf16=bf16, compile_blocks=compiled)
    initialise(model, 0, world.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3 if shape.hidden_width < 1024 else 1e-4, fused=True)
    tokens = torch.randint(shape.vocab_size, (batch, context + 1), generator=seeded(world.rank)).to(world.device)
    losses: list[float] = []

    def step() -> None:
        loss = bench.faults.tamper(model(tokens[:, :-1], tokens[:, 1:]))
        loss.backward()
        clip_grad_norm_(model, 1.0, optimizers=[optimizer])
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    with watchdog().busy() if compiled else contextlib.nullcontext():
        seconds = [bench.time(step)]
    end = time.perf_counter() + request.seconds
    while from_rank_zero(len(seconds) < _FEWEST_STEPS or time.perf_counter() < end):
        watchdog().beat()
        seconds.append(bench.time(step))
    speed = batch * context / statistics.fmean(seconds[1:])
    peak, basis = peak_flops(world.device, torch.bfloat16 if bf16 else torch.float32)
    finite = [loss if math.isfinite(loss) else None for loss in losses]
    return Trained(
        shape.parameters, finite, speed, speed * shape.flops_per_token(context) / peak, basis, compiled, uncompiled
    )


def _sized_for(on_cpu: bool, room: float) -> tuple[Shape, int, int]:
    """The shape, the batch and the context. It fits unsharded: a layer of the large one takes about 1.5 GiB."""
    if on_cpu or room < 4 * _GIB:
        return (
            Shape(vocab_size=512, hidden_width=128, num_layers=2, num_heads=4, intermediate_size=256).completed(),
            4,
            128,
        )
    layers = max(1, min(16, int((room - 6 * _GIB) / (2 * _GIB))))
    shape = Shape(vocab_size=32000, hidden_width=2048, num_layers=layers, num_heads=16, intermediate_size=8192)
    return shape.completed(), 2, 2048
