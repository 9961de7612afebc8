#!/usr/bin/env python3
# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Train a Llama with FSDP2, hybrid sharding and tensor parallelism, and end in a verdict."""

import argparse
import contextlib
import os
from dataclasses import asdict
from pathlib import Path

import msgspec
import torch

from seatrial.base.console import say
from seatrial.base.errors import Failure, UsageError
from seatrial.cluster.ranks import detect_ranks
from seatrial.data import text as data
from seatrial.data.token_file import Draw
from seatrial.distributed.layout import divisors, split_batch
from seatrial.distributed.runtime import gather, watchdog
from seatrial.models.llama import pretrained
from seatrial.models.llama.parallel import sharded_llama
from seatrial.models.llama.plan import make_plan, plan_ahead
from seatrial.models.llama.weights import initialise
from seatrial.results.result import PASS, Check
from seatrial.spec.preset import Shape
from seatrial.training import llama_flags as settings
from seatrial.training import llama_session as session
from seatrial.training.arguments import case_parser, entry_point, parse_case_flags
from seatrial.training.checkpointer import Checkpointer
from seatrial.training.optimizer import Updater
from seatrial.training.run import Run
from seatrial.training.trend import LossTrend
from seatrial.training.verdicts import nothing_to_train

RANKS_TO_PREPARE_FOR = 32


def train(run: Run, args: argparse.Namespace, shape: Shape) -> None:
    world, history = run.world, run.history
    session.fit_flags_to_device(run, args)
    plan = make_plan(args, shape, world.size, world.local_size, on_cpu=world.device.type == "cpu", bf16=args.bf16)
    plan.require_fit(world.device, world.local_size)
    run.say(str(plan))
    if args.export_to and not run.restarted:
        pretrained.require_free(Path(args.export_to))

    layout = plan.layout
    model = sharded_llama(
        shape,
        layout,
        bf16=args.bf16,
        activation_checkpointing=args.activation_checkpointing,
        cpu_offload=args.cpu_offload,
        compile_blocks=args.compile,
    )
    updater = Updater(model, args)
    checkpointer = Checkpointer(
        args.checkpoint_dir or run.output_dir / "checkpoints",
        model,
        updater.optimizer,
        keep=args.checkpoint_keep,
        identity=msgspec.structs.asdict(shape),
        warn=lambda text: run.warn("checkpoint folder", text),
    )
    saved = session.resume(run, checkpointer, args.resume_from_checkpoint)
    step = saved_step = saved.get("step", 0)
    if step >= args.max_steps and not run.restarted:
        raise nothing_to_train(f"{checkpointer.last} has finished {step} steps", "--max_steps")
    if args.init_from and not saved:
        with watchdog().busy():
            pretrained.load_pretrained(model, pretrained.weight_files(args.init_from))
    elif not saved:
        initialise(model, args.seed, world.device)

    global_batch = args.global_batch_size or saved.get("global_batch") or args.train_batch_size * layout.data_parallel
    micro_batch, accumulation = split_batch(global_batch, layout.data_parallel, args.train_batch_size)
    run.say(f"Global batch: {global_batch} = {layout.data_parallel} ranks x {micro_batch} x {accumulation} accumulated")
    draw = Draw(args.max_context_width, global_batch, world.rank // layout.tp, layout.data_parallel, args.seed)
    tokenizer, batches = session.open_data(run, args, draw)
    if saved and (warning := batches.resume(saved["data"])):
        run.warn("dataset", warning)
    fixed = {"global_batch": global_batch, "schedule": asdict(updater.schedule)}
    for name in (name for name in fixed if saved.get(name, fixed[name]) != fixed[name]):
        run.warn(name, f"the flags change the {name} from the checkpoint's {saved[name]} to {fixed[name]}")
    trend, position = LossTrend(saved.get("losses", [])), batches.position()
    from_pretrained = saved.get("pretrained", bool(args.init_from))

    def save() -> int:
        with history.timing("checkpoint"):
            positions = gather(position)[:: layout.tp]
            checkpointer.save(step, fixed | {"data": positions, "losses": trend.losses, "pretrained": from_pretrained})
        return int(step)

    history.log_every = args.logging_freq
    history.measure_mfu(torch.bfloat16 if args.bf16 else torch.float32)
    run.describe(global_batch_size=global_batch, bf16=args.bf16, mesh=str(layout), parameters=shape.parameters)
    run.start_training(step, world_sizes=[ranks * layout.tp for ranks in divisors(global_batch)])
    activations = (
        torch.autograd.graph.save_on_cpu(True, world.device.type)
        if args.offload_activations
        else contextlib.nullcontext()
    )

    while step < args.max_steps:
        run.begin_step(step + 1)
        with history.timing("data"):
            batch = data.to_device(batches.next(), world.device)
        if args.epochs and batches.passes >= args.epochs:
            run.say(f"Stopping after step {step}: --epochs {args.epochs} is reached")
            break
        step, position = step + 1, batches.position()
        own_loss = torch.zeros((), device=world.device)
        for tokens in batch.split(micro_batch):
            with activations:
                loss = run.faults.tamper(model(tokens[:, :-1], tokens[:, 1:])) / accumulation
            loss.backward()
            own_loss += loss.detach()
        try:
            mean_loss, grad_norm = updater.measure(step, own_loss)
        except Failure:  # A NaN stops all ranks here. The last good checkpoint may still be on its way to disk.
            checkpointer.wait()
            raise
        lr = updater.update(step, grad_norm)
        trend.add(mean_loss)

        extra = (
            session.validate(run, model, batches, step)
            if args.validation_freq and step % args.validation_freq == 0
            else {}
        )
        tokens_here = batch[:, 1:].numel() / layout.tp
        history.count(
            samples=len(batch) / layout.tp, tokens=tokens_here, flops=tokens_here * shape.flops_per_token(draw.context)
        )
        logged = bool(extra) or step == args.max_steps
        session.print_step(
            run, history.update({"loss": own_loss}, step, force=logged, grad_norm=grad_norm, lr=lr, **extra)
        )
        stopping = run.stop_requested()
        if stopping or (args.checkpoint_freq and step % args.checkpoint_freq == 0):
            saved_step = save()
        if stopping:
            checkpointer.wait()
            raise run.interruption(step)

    if step == saved.get("step", 0) and not (saved and run.restarted):
        raise nothing_to_train(f"the data's {args.epochs} epochs end at step {step}", "--epochs")
    if args.checkpoint_freq and saved_step != step:
        saved_step = save()
    run.result.checks += trend.checks(shape.vocab_size, pretrained=from_pretrained)
    run.check(Check("finite", PASS, f"every loss and gradient norm of {step} steps"))
    if args.export_to:
        pretrained.export(model, Path(args.export_to), args.max_context_width, tokenizer.file)
    run.check(checkpointer.verify(step))
    run.result.summary |= {"loss": trend.losses[-1], "steps": step}


@entry_point
def main() -> None:
    parser = case_parser(__doc__)
    settings.add_llama_flags(parser)
    settings.add_fsdp_flags(parser)
    args = parse_case_flags(parser)
    shape = settings.resolve(args)
    if args.plan:
        plan = plan_ahead(args, shape)
        if detect_ranks(os.environ).rank == 0:
            say(str(plan))
    elif args.prepare:
        ranks = (args.world_size or RANKS_TO_PREPARE_FOR) // args.tp
        data.prepare(args, args.global_batch_size or args.train_batch_size * max(1, ranks))
        if args.init_from:
            say(f"{args.init_from} is ready in {pretrained.weight_files(args.init_from)[0].parent}")
    elif args.world_size:
        raise UsageError("--world_size is for --plan and `seatrial prepare`. The launcher sets the ranks of a run.")
    else:
        with Run("fsdp", args) as run:
            train(run, args, shape)


if __name__ == "__main__":
    main()
