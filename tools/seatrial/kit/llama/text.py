# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The text that a run trains on, and its place in it."""

import argparse
from typing import Any

import torch

from seatrial.data import hub
from seatrial.data import text as data
from seatrial.data.token_file import Draw
from seatrial.data.tokenizer import Tokenizer
from seatrial.distributed.runtime import gather, watchdog
from seatrial.results.result import SKIP, Check
from seatrial.training.lifecycle import Lifecycle
from seatrial.training.loop import Run
from seatrial.training.verdicts import nothing_to_train


class Text:
    """This rank's share of each global batch. Each `ranks_per_replica` neighbouring ranks get the same."""

    def __init__(self, run: Run, args: argparse.Namespace, global_batch: int, ranks_per_replica: int) -> None:
        self._run, self._args, self._ranks_per_replica = run, args, ranks_per_replica
        self._began_after = run.step
        replica, replicas = run.world.rank // ranks_per_replica, run.world.size // ranks_per_replica
        draw = Draw(args.max_context_width, global_batch, replica, replicas, args.seed)
        self.tokenizer, self._batches = open_data(run, args, draw)
        self._position = self._batches.position()
        """After the last batch that was handed out."""
        self._ahead: torch.Tensor | None = None

    def next(self) -> torch.Tensor:
        """Sequences on the device, each one token longer than the context."""
        batch = self._read() if self._ahead is None else self._ahead
        self._position = self._batches.position()
        # A step early, so that a stream's ranks have compared their passes by the time `is_used_up` asks.
        self._ahead = self._read() if getattr(self._args, "epochs", None) else None
        return batch

    def is_used_up(self) -> bool:
        """Whether `--epochs` is reached. Only reading the next batch tells."""
        epochs, step = self._args.epochs, self._run.step
        if epochs and self._ahead is None:
            self._ahead = self._read()
        if not epochs or self._batches.passes < epochs:
            return False
        self._run.say(f"Stopping after step {step}: --epochs {epochs} is reached")
        if step == self._began_after and not (step and self._run.restarted):
            raise nothing_to_train(f"the data's {epochs} epochs end at step {step}", "--epochs")
        return True

    def validate(self, model: torch.nn.Module) -> dict[str, float]:
        """`validation_loss`, at the steps that `--validation_freq` names. At the others, nothing."""
        every, step = self._args.validation_freq, self._run.step
        return validation_loss(self._run, self._args, model, self._batches, step) if every and step % every == 0 else {}

    def state_dict(self) -> list[dict[str, Any]]:
        """A collective: every replica's position."""
        return gather(self._position)[:: self._ranks_per_replica]

    def load_state_dict(self, positions: list[dict[str, Any]]) -> None:
        if warning := self._batches.resume(positions):
            self._run.warn("dataset", warning)
        self._position = self._batches.position()

    def _read(self) -> torch.Tensor:
        with self._run.history.timing("data"):
            return data.to_device(self._batches.next(), self._run.device)


def open_data(run: Lifecycle, args: argparse.Namespace, draw: Draw) -> tuple[Tokenizer, data.Batches]:
    with watchdog().busy():
        tokenizer = Tokenizer(args.tokenizer)
        tokenizer.require_fit(args.vocab_size)
        batches = data.open_batches(args, tokenizer, draw)
    for warning in filter(None, (data.prepared_shortfall(args, tokenizer, draw.global_batch), data.passed_over(args))):
        run.warn("dataset", warning)
    if args.dataset_config_name and (args.dataset.lower() == "builtin" or hub.is_local(args.dataset)):
        run.warn("dataset", "--dataset_config_name does not apply to local text")
    return tokenizer, batches


def validation_loss(
    run: Lifecycle, args: argparse.Namespace, model: torch.nn.Module, batches: data.Batches, step: int
) -> dict[str, float]:
    with run.history.timing("evaluation"), torch.no_grad():
        with watchdog().busy():
            held_out = batches.validation(args.validation_batches, args.val_batch_size)
        held_out = held_out[: min(gather(len(held_out)))]
        if not held_out:
            if all(check.name != "validation" for check in run.result.checks):
                run.check(Check("validation", SKIP, "too little text is held out to give every rank a batch"))
            return {}
        on_device = (data.to_device(batch, run.world.device) for batch in held_out)
        model.eval()
        own = torch.stack([model(batch[:, :-1], batch[:, 1:]) for batch in on_device]).mean().item()
        model.train()
        loss = sum(gather(own)) / run.world.size
    run.say(f"Batch {step} Validation loss: {loss:.5f}")
    return {"validation_loss": loss}
