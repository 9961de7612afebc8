#!/usr/bin/env python3
# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Train a Llama in pipeline stages, compare it with the unsplit model, and time each schedule."""

import argparse
import statistics
import time
from dataclasses import asdict

import msgspec
import torch

from seatrial.base.console import some
from seatrial.base.errors import UsageError
from seatrial.base.flags import integer
from seatrial.data import text as data
from seatrial.data.token_file import Draw
from seatrial.distributed.device import memory_for_rank
from seatrial.distributed.runtime import gather, watchdog
from seatrial.models import parity
from seatrial.models.llama.stages import SCHEDULES, Pipeline, require_feasible, stage_count
from seatrial.models.llama.weights import plain_llama
from seatrial.results.result import SKIP, Check
from seatrial.spec.preset import Shape
from seatrial.training import llama_flags as settings
from seatrial.training import llama_session as session
from seatrial.training.arguments import case_parser, entry_point, parse_case_flags
from seatrial.training.checkpoint_files import latest_state
from seatrial.training.checkpointer import Checkpointer
from seatrial.training.optimizer import Updater
from seatrial.training.run import Run

DEFAULT_STEPS = 6


def compare_with_unsplit(run: Run, name: str, pipeline: Pipeline, batch: torch.Tensor, loss: float) -> Check:
    """Every rank runs the whole model on the same batch, and checks the gradients of its own stages."""
    world, shape = run.world, pipeline.model.shape
    room = memory_for_rank(world.device, world.local_size)
    activations = (
        run.args.train_batch_size * batch.shape[1] * (20 * shape.num_layers * shape.hidden_width + 3 * shape.vocab_size)
    )
    if not all(gather(4 * (2 * shape.parameters + activations) < room / 2)):
        return Check(name, SKIP, "the unsplit model does not fit on one rank. Compare with a smaller --model.")
    with watchdog().busy():
        reference, expected_loss = plain_llama(shape, run.args.seed, world.device), 0.0
        for tokens in batch.split(run.args.train_batch_size):
            part = parity.plain_loss(reference, tokens) * len(tokens) / len(batch)
            part.backward()
            expected_loss += part.item()
    errors = gather(parity.worst_gradient(parity.gradients_of(pipeline.model), parity.gradients_of(reference)))
    limit, loss_error = parity.tolerance(world.device), abs(loss / expected_loss - 1)
    wrong = [rank for rank, (error, _) in enumerate(errors) if error > limit]
    detail = (
        f"against the unsplit model, the loss is off by {loss_error:.1e} and the worst gradient by {max(errors)[0]:.1e}"
    )
    detail += f" ({max(errors)[1]}; wrong on {some(map(world.name, wrong))})" if wrong else ""
    return Check.of(
        name, not wrong and loss_error <= limit, f"{detail}; the limit is {limit:g}", (world.hosts[r] for r in wrong)
    )


def train(run: Run, args: argparse.Namespace, shape: Shape, layers_were_stated: bool) -> None:
    world, history = run.world, run.history
    schedules = list(SCHEDULES) if args.schedule == "all" else [args.schedule]
    stages = max(stage_count(schedule, world.size) for schedule in schedules)
    if shape.num_layers < stages and not layers_were_stated:
        run.say(f"Using {stages} layers instead of the preset's {shape.num_layers}, so that every stage has one")
        shape = msgspec.structs.replace(shape, num_layers=stages)
    microbatches = args.microbatches or 2 * world.size
    for schedule in schedules:
        require_feasible(schedule, world.size, shape.num_layers, microbatches)
    one_round = microbatches * args.train_batch_size
    global_batch = args.global_batch_size or one_round
    if global_batch % one_round:
        raise UsageError(
            f"--global_batch_size must be a multiple of {microbatches} microbatches x {args.train_batch_size}"
        )
    run.describe(num_layers=shape.num_layers, microbatches=microbatches, global_batch_size=global_batch)

    # The schedules take turns, each from the same weights and data, and the steps count on through them.
    folder = run.output_dir / "checkpoints"
    identity = msgspec.structs.asdict(shape) | {"schedules": schedules, "steps": args.max_steps}
    saved = gather(latest_state(folder) if run.restarted else {})[0]
    step = saved.get("step", 0)
    run.result.checks += [Check(**check) for check in saved.get("extra", {}).get("checks", ())]
    speeds = saved.get("extra", {}).get("speeds", {})
    history.log_every = args.logging_freq
    history.measure_mfu(torch.float32)
    run.start_training(step, world_sizes=[world.size])

    for turn, schedule in list(enumerate(schedules))[step // args.max_steps :]:
        with history.timing("evaluation"):
            pipeline = Pipeline(shape, schedule, microbatches, args.seed)
            updater = Updater(pipeline.model, args, uncounted=pipeline.duplicates)
            _, batches = session.open_data(run, args, Draw(args.max_context_width, global_batch, 0, 1, args.seed))
        if step % args.max_steps:
            state = session.resume(
                run, Checkpointer(folder, pipeline.model, updater.optimizer, identity=identity), None
            )
            if not state:
                raise UsageError(f"{folder} has no checkpoint that all ranks can read. Name another --output_dir.")
            batches.resume(state["data"])
        seconds = []
        for own_step in range(step - turn * args.max_steps + 1, args.max_steps + 1):
            step += 1
            run.begin_step(step)
            with history.timing("data"):
                batch = data.to_device(batches.next(), world.device)
            began = time.perf_counter()
            own_loss = pipeline.accumulate(batch, args.train_batch_size)
            for gradient in list(parity.gradients_of(pipeline.model).values())[:1]:
                gradient.copy_(run.faults.tamper(gradient))
            loss, grad_norm = updater.measure(step, own_loss)
            seconds.append(time.perf_counter() - began)
            if own_step == 1:
                with history.timing("evaluation"):
                    run.check(compare_with_unsplit(run, schedule, pipeline, batch, loss))
            lr = updater.update(own_step, grad_norm)

            tokens = batch[:, 1:].numel() / world.size
            history.count(
                samples=len(batch) / world.size,
                tokens=tokens,
                flops=tokens * shape.flops_per_token(args.max_context_width),
            )
            last = own_step == args.max_steps
            session.print_step(
                run, history.update({"loss": loss}, step, force=last, grad_norm=grad_norm, lr=lr, schedule=schedule)
            )
            if last:
                speeds[schedule] = batch[:, 1:].numel() / statistics.median(seconds[1:] or seconds)
            if run.stop_requested():
                checkpointer = Checkpointer(folder, pipeline.model, updater.optimizer, keep=1, identity=identity)
                checks = [asdict(check) for check in run.result.checks]
                checkpointer.save(step, {"data": [batches.position()], "checks": checks, "speeds": speeds})
                checkpointer.wait()
                raise run.interruption(step)
    for schedule, speed in speeds.items():
        run.say(f"{schedule}: {speed:,.0f} tokens/s forward and backward, with {microbatches} microbatches")
    run.result.summary |= {"steps": step, "tokens_per_second_by_schedule": speeds}


@entry_point
def main() -> None:
    parser = case_parser(__doc__)
    settings.add_llama_flags(parser)
    parser.add_argument("--schedule", type=str.lower, choices=[*SCHEDULES, "all"], default="all")
    parser.add_argument("--microbatches", type=integer(1, 10**5), metavar="N", help="default: two for each rank")
    parser.set_defaults(max_steps=DEFAULT_STEPS)
    args = parse_case_flags(parser)
    layers_were_stated = args.num_layers is not None
    shape = settings.resolve(args)
    if args.prepare:
        data.prepare(args, args.global_batch_size or args.train_batch_size * (args.microbatches or 64))
        return
    with Run("pipeline", args) as run:
        train(run, args, shape, layers_were_stated)


if __name__ == "__main__":
    main()
