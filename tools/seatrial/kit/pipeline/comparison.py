# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A pipeline's loss and gradients against the unsplit model's."""

import argparse

import torch

from seatrial.base.console import some
from seatrial.distributed.device import memory_for_rank
from seatrial.distributed.runtime import gather
from seatrial.models import parity
from seatrial.models.build import plain_model
from seatrial.models.llama.stages import Pipeline
from seatrial.results.result import SKIP, Check
from seatrial.training.loop import Run


def compare_with_unsplit(
    run: Run, args: argparse.Namespace, name: str, pipeline: Pipeline, batch: torch.Tensor, loss: float
) -> Check:
    """Every rank runs the whole model on the same batch, and checks the gradients of its own stages."""
    world, shape = run.world, pipeline.model.shape
    room = memory_for_rank(world.device, world.local_size)
    activations = (
        args.train_batch_size * batch.shape[1] * (20 * shape.num_layers * shape.hidden_width + 3 * shape.vocab_size)
    )
    if not all(gather(4 * (2 * shape.parameters + activations) < room / 2)):
        return Check(name, SKIP, "the unsplit model does not fit on one rank. Compare with a smaller --model.")
    with run.busy():
        reference, expected_loss = plain_model(shape, args.seed, world.device), 0.0
        for tokens in batch.split(args.train_batch_size):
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
    hosts = [world.hosts[rank] for rank in wrong] if len(wrong) < world.size else []
    return Check.of(name, not wrong and loss_error <= limit, f"{detail}; the limit is {limit:g}", hosts)
