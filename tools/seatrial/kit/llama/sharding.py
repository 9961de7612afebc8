# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""From the FSDP flags to a sharded Llama, and what else they ask for: a plan, prepared data, an export."""

import argparse
from pathlib import Path

from seatrial.base.console import say
from seatrial.data import text
from seatrial.data.tokenizer import Tokenizer
from seatrial.distributed.device import CPU, device_name, has_native_bf16
from seatrial.distributed.runtime import gather, own_rank
from seatrial.models.llama import pretrained
from seatrial.models.llama.model import Llama
from seatrial.models.llama.origin import find_origin
from seatrial.models.llama.parallel import sharded_llama
from seatrial.models.llama.plan import make_plan, plan_ahead
from seatrial.spec.preset import Shape
from seatrial.training.lifecycle import Lifecycle

_RANKS_TO_PREPARE_FOR = 32


def sharded_model(run: Lifecycle, args: argparse.Namespace, shape: Shape) -> Llama:
    """Prints the plan, and refuses one that cannot fit. The weights are not set yet."""
    world = run.world
    fit_flags_to_device(run, args)
    plan = make_plan(args, shape, world.size, world.local_size, on_cpu=world.device == CPU, bf16=args.bf16)
    plan.require_fit(world.device, world.local_size)
    run.say(str(plan))
    run.describe(bf16=args.bf16, mesh=str(plan.layout), parameters=shape.parameters)
    if args.export_to and not run.restarted:
        pretrained.require_free(Path(args.export_to))
    if args.export_to and world.rank == 0:
        with run.busy():
            unknown = find_origin(args.init_from, Tokenizer(args.tokenizer)).out_of_reach
        if unknown:
            advice = "`seatrial prepare` fetches them, where there is a network."
            run.warn("export", f"the hub is out of reach, so the export will lack any {', '.join(unknown)}. {advice}")
    return sharded_llama(
        shape,
        plan.layout,
        bf16=args.bf16,
        activation_checkpointing=args.activation_checkpointing,
        cpu_offload=args.cpu_offload,
        compile_blocks=args.compile,
    )


def fit_flags_to_device(run: Lifecycle, args: argparse.Namespace) -> None:
    device, native = run.world.device, all(gather(has_native_bf16(run.world.device)))
    if args.bf16 and not native:
        run.warn("bf16", f"{device_name(device)} emulates bf16, which can be 50 times slower than --bf16 0")
    args.bf16 = native if args.bf16 is None else args.bf16
    for flag in ("cpu_offload", "offload_activations"):
        if getattr(args, flag) and device == CPU:
            run.warn(flag, f"--{flag} does not apply: this run is on the CPU already")
            setattr(args, flag, False)


def print_plan(args: argparse.Namespace, shape: Shape) -> None:
    plan = plan_ahead(args, shape)
    if own_rank() == 0:
        say(str(plan))


def prepare_sharded(args: argparse.Namespace) -> None:
    ranks = (args.world_size or _RANKS_TO_PREPARE_FOR) // args.tp
    text.prepare(args, args.global_batch_size or args.train_batch_size * max(1, ranks))
    if args.export_to:
        find_origin(args.init_from, Tokenizer(args.tokenizer))
    if args.init_from:
        say(f"{args.init_from} is ready in {pretrained.weight_files(args.init_from)[0].parent}")


def export(model: Llama, args: argparse.Namespace, tokenizer: Tokenizer) -> None:
    """A collective: write the model to `--export_to`, for transformers."""
    kept = find_origin(args.init_from, tokenizer).files if own_rank() == 0 else {}
    pretrained.export(model, Path(args.export_to), args.max_context_width, tokenizer.file, kept)
