# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""From the FSDP flags to a sharded model, and what else they ask for: a plan, or prepared data."""

import argparse

from seatrial.base.console import say, tell
from seatrial.data import text
from seatrial.distributed.device import CPU, memory_for_rank
from seatrial.distributed.runtime import gather, own_rank
from seatrial.kit.llama.exporting import EXPORTERS, Exporter, fetch_kept_files
from seatrial.kit.llama.fitting import fit_flags_to_device, inapplicable_flags
from seatrial.models import build, pretrained
from seatrial.models.family import Model
from seatrial.models.plan import fit_to_flags, make_plan, plan_ahead
from seatrial.spec.preset import Shape
from seatrial.training.loop import Run

_RANKS_TO_PREPARE_FOR = 32
_OF_A_FINE_TUNE = ("dataset", "tokenizer", "max_context_width", "train_batch_size", "max_steps", "lr")


def sharded_model(run: Run, args: argparse.Namespace, shape: Shape) -> Model:
    """Prints the plan, and refuses one that cannot fit. The weights are not set yet."""
    world, exporter = run.world, Exporter(run, args)
    fit_flags_to_device(run, args)
    asked = make_plan(args, shape, world.size, world.local_size, on_cpu=world.device == CPU, bf16=args.bf16)
    plan = fit_to_flags(asked, args, min(gather(memory_for_rank(world.device, world.local_size))))
    plan.require_fit(world.device, world.local_size)
    run.say(str(plan))
    run.entangled_ranks = plan.layout.entangled
    args.largest_micro_batch = args.train_batch_size
    if plan.micro_batch < asked.micro_batch:
        args.largest_micro_batch = plan.micro_batch
        run.warn("memory", f"{asked.micro_batch} sequences would not fit, so they go {plan.micro_batch} at a time")
    run.describe(bf16=args.bf16, compile=args.compile, activation_checkpointing=plan.recompute)
    run.describe(mesh=str(plan.layout), parameters=shape.parameters)
    if args.init_from:
        _say_defaults(run, args)
    if args.export_to:
        exporter.look_ahead(args)
    model = build.sharded_model(
        shape,
        plan.layout,
        bf16=args.bf16,
        fp8=args.fp8,
        activation_checkpointing=plan.recompute,
        cpu_offload=args.cpu_offload,
        compile_blocks=args.compile,
    )
    EXPORTERS[model] = exporter
    return model


def _say_defaults(run: Run, args: argparse.Namespace) -> None:
    if left_out := [f"--{name} {getattr(args, name)}" for name in _OF_A_FINE_TUNE if name in args.defaulted]:
        run.say(f"Fine-tuning with these defaults: {' '.join(left_out)}")


def print_plan(args: argparse.Namespace, shape: Shape) -> None:
    plan = plan_ahead(args, shape)
    if own_rank() == 0:
        say(str(plan))
        if args.inapplicable:
            tell(f"warning: {inapplicable_flags(args)}")


def prepare_sharded(args: argparse.Namespace) -> None:
    ranks = (args.world_size or _RANKS_TO_PREPARE_FOR) // (args.tp * args.cp)
    text.prepare(args, args.global_batch_size or args.train_batch_size * max(1, ranks))
    if args.export_to:
        fetch_kept_files(args)
    if args.init_from:
        say(f"{args.init_from} is ready in {pretrained.weight_files(args.init_from)[0].parent}")
