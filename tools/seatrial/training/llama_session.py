# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What the FSDP and pipeline cases do alike around their loops."""

import argparse
from pathlib import Path
from typing import Any

import torch

from seatrial.base.console import say
from seatrial.data import hub
from seatrial.data import text as data
from seatrial.data.token_file import Draw
from seatrial.data.tokenizer import Tokenizer
from seatrial.distributed.device import CPU, device_name, has_native_bf16
from seatrial.distributed.runtime import gather, watchdog
from seatrial.results.metrics import Row
from seatrial.results.result import SKIP, Check
from seatrial.training.checkpoint_files import STATE_FILE, read_state
from seatrial.training.checkpointer import Checkpointer
from seatrial.training.run import Run


def open_data(run: Run, args: argparse.Namespace, draw: Draw) -> tuple[Tokenizer, data.Batches]:
    with watchdog().busy():
        tokenizer = Tokenizer(args.tokenizer)
        tokenizer.require_fit(args.vocab_size)
        batches = data.open_batches(args, tokenizer, draw)
    if shortfall := data.prepared_shortfall(args, tokenizer, draw.global_batch):
        run.warn("dataset", shortfall)
    if args.dataset_config_name and (args.dataset.lower() == "builtin" or hub.is_local(args.dataset)):
        run.warn("dataset", "--dataset_config_name does not apply to local text")
    return tokenizer, batches


def fit_flags_to_device(run: Run, args: argparse.Namespace) -> None:
    device, native = run.world.device, all(gather(has_native_bf16(run.world.device)))
    if args.bf16 and not native:
        run.warn("bf16", f"{device_name(device)} emulates bf16, which can be 50 times slower than --bf16 0")
    args.bf16 = native if args.bf16 is None else args.bf16
    for flag in ("cpu_offload", "offload_activations"):
        if getattr(args, flag) and device == CPU:
            run.warn(flag, f"--{flag} does not apply: this run is on the CPU already")
            setattr(args, flag, False)


def resume(run: Run, checkpointer: Checkpointer, source: str | None) -> dict[str, Any]:
    """The saved state, or nothing. A job's own later checkpoints outrank those that it began from."""
    named = checkpointer.latest(source) if source and Path(source) != checkpointer.folder else None
    pinned = named and not run.restarted and (Path(source or "") / STATE_FILE).exists()
    found = [path for path in (named, None if pinned else checkpointer.latest()) if path]
    if not found:
        if source:
            run.say(f"No complete checkpoint in {source}: starting fresh")
        return {}
    path = max(found, key=lambda each: read_state(each)["step"])
    state = checkpointer.load(path) or {}
    run.say(f"Resuming from {path}, after step {state['step']}")
    return state


def validate(run: Run, model: torch.nn.Module, batches: data.Batches, step: int) -> dict[str, float]:
    with run.history.timing("evaluation"), torch.no_grad():
        with watchdog().busy():
            held_out = batches.validation(run.args.validation_batches, run.args.val_batch_size)
        held_out = held_out[: min(gather(len(held_out)))]
        if not held_out:
            if all(check.name != "validation" for check in run.result.checks):
                run.check(Check("validation", SKIP, "too little text is held out to give every rank a batch"))
            return {}
        on_device = (data.to_device(batch, run.world.device) for batch in held_out)
        own = torch.stack([model(batch[:, :-1], batch[:, 1:]) for batch in on_device]).mean().item()
        loss = sum(gather(own)) / run.world.size
    run.say(f"Batch {step} Validation loss: {loss:.5f}")
    return {"validation_loss": loss}


def print_step(run: Run, row: Row | None) -> None:
    # From every node: HyperPod's hang detector watches each node's output.
    if row and run.world.local_rank == 0:
        say(
            f"Batch {row['step']} Loss: {row['loss']:.5f}, Speed: {row['samples_per_second']:.2f} samples/sec, "
            f"lr: {row['lr']:.6f}, grad norm: {row['grad_norm']:.4f}, {row['tokens_per_second']:.0f} tokens/sec"
            + (f", schedule: {row['schedule']}" if "schedule" in row else "")
        )
