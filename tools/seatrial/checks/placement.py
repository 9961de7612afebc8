# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A distributed step in which some parameters, activations and collectives stay on the CPU while the
rest are on the accelerator. Every tensor must be where it belongs, and the gradients must be right.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from seatrial.base.console import some
from seatrial.checks.harness.trial import Trial
from seatrial.distributed.device import CPU
from seatrial.distributed.runtime import gather
from seatrial.models import parity
from seatrial.results.result import FAIL, SKIP, Check

ORDER = 50
_WORDS, _WIDTH, _SAMPLES = 64, 32, 8


class Mixed(nn.Module):
    """The table and the head are on the CPU, as when they are too large for the accelerator."""

    def __init__(self, accelerator: torch.device) -> None:
        super().__init__()
        self.homes = {"table": CPU, "body": accelerator, "head": CPU}
        generator = torch.Generator().manual_seed(0)
        for name, size in (("table", (_WORDS, _WIDTH)), ("body", (_WIDTH, _WIDTH)), ("head", (_WORDS, _WIDTH))):
            self.register_parameter(
                name, nn.Parameter((torch.randn(size, generator=generator) / 4).to(self.homes[name]))
            )

    def forward(self, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        table, body, head = self.parameters()
        rows = F.embedding(tokens.to(table.device), table)
        hidden = F.linear(rows.to(body.device), body).tanh()
        return {"table": rows, "body": hidden, "head": F.linear(hidden.to(head.device), head)}


def step(model: Mixed, batch: torch.Tensor, reduce: Callable[[torch.Tensor], torch.Tensor]) -> list[str]:
    """Forward, backward and `reduce` on each gradient. Returns the tensors that were in the wrong place."""
    activations = model(batch[:, 0])
    F.cross_entropy(activations["head"], batch[:, 1].to(activations["head"].device)).backward()
    misplaced = []
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None
        tensors = {
            "parameter": parameter,
            "activation": activations[name],
            "gradient": parameter.grad,
            "collective": reduce(parameter.grad),
        }
        home = model.homes[name]
        misplaced += [
            f"the {name}'s {what} is on {each.device}, not {home}"
            for what, each in tensors.items()
            if each.device != home
        ]
    return misplaced


def run(trial: Trial) -> list[Check]:
    world = trial.world
    batch = torch.randint(_WORDS, (world.size, _SAMPLES, 2), generator=torch.Generator().manual_seed(1))
    model, reference, alone = Mixed(world.device), Mixed(CPU), Mixed(CPU)
    step(reference, batch.flatten(0, 1), lambda gradient: gradient)
    step(alone, batch[world.rank], lambda gradient: gradient)
    contributions: list[torch.Tensor] = []

    def average(gradient: torch.Tensor) -> torch.Tensor:
        contributions.append(gradient.copy_(trial.faults.tamper(gradient)).clone())
        dist.all_reduce(gradient)
        return gradient.div_(world.size)

    misplaced = gather(step(model, batch[world.rank], average))
    own_error = max(map(parity.relative_error, contributions, parity.gradients_of(alone).values()))
    errors = gather((own_error, parity.worst_gradient(parity.gradients_of(model), parity.gradients_of(reference))[0]))
    limit, worst = parity.tolerance(world.device), max(map(max, errors))
    if astray := [rank for rank, found in enumerate(misplaced) if found]:
        return [trial.verdict("placement", astray, "", some(misplaced[astray[0]]))]
    wrong = [rank for rank, (own, _) in enumerate(errors) if own > limit] or [
        rank for rank, (_, reduced) in enumerate(errors) if reduced > limit
    ]
    check = trial.verdict(
        "placement",
        wrong,
        f"the gradients are within {worst:.1e} of the reference",
        f"the gradients are off by {worst:.1e}",
        FAIL,
    )
    return (
        [check, Check("placement mixed", SKIP, "there is no accelerator, so all parts ran on the CPU")]
        if trial.on_cpu
        else [check]
    )
