# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""One plain process: no sharding, torch's own loss, clipping and AdamW."""

import argparse
from pathlib import Path

import pytest
import torch

from seatrial.data.text import open_batches
from seatrial.data.token_file import Draw
from seatrial.data.tokenizer import Tokenizer
from seatrial.distributed.device import CPU
from seatrial.models.llama.weights import plain_llama
from seatrial.spec.preset import Shape
from tests.support import result_of, rows_of

RECORD_GRADIENTS = """
import os, torch
from seatrial.training import optimizer
from seatrial.models import parity
make, update = optimizer.Updater.__init__, optimizer.Updater.update
def remember(self, model, *rest, **options):
    self.model = model
    make(self, model, *rest, **options)
def record(self, step, norm):
    torch.save(parity.gradients_of(self.model), f"gradients-{step}-{os.environ['RANK']}.pt")
    return update(self, step, norm)
optimizer.Updater.__init__, optimizer.Updater.update = remember, record
"""


def assert_equal_to_plain(folder, steps, device=CPU):
    """Compares the last `steps` rows, and the gradients that RECORD_GRADIENTS left."""
    args = argparse.Namespace(**result_of(folder)["config"])
    model = plain_llama(
        Shape(**{name: getattr(args, name) for name in Shape.__struct_fields__ if name in args}), args.seed, device
    )
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.__class__ = torch.nn.Linear
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, args.weight_decay), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(args.beta1, args.beta2))
    batches = open_batches(
        args, Tokenizer("bytes"), Draw(args.max_context_width, args.global_batch_size, 0, 1, args.seed)
    )
    rows = rows_of(folder)[-steps:]
    assert len(rows) == steps
    for step, row in enumerate(rows, 1):
        batch = batches.next().to(device)
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        recorded = {
            name: value for path in Path().glob(f"gradients-{step}-*.pt") for name, value in torch.load(path).items()
        }
        for name, parameter in model.named_parameters():
            assert (recorded[name].to(device) - parameter.grad).norm() <= 1e-3 * parameter.grad.norm(), (step, name)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), args.grad_clip)
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4), step
        for group in optimizer.param_groups:
            group["lr"] = row["lr"]
        optimizer.step()
        optimizer.zero_grad()
