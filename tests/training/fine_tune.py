# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""An ordinary transformers script with seatrial's five lines. The flags are for the tests."""

import argparse
import os
import random
import subprocess

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler
from transformers import GPT2Config, GPT2LMHeadModel, get_cosine_schedule_with_warmup

import seatrial

parser = argparse.ArgumentParser()
parser.add_argument("output_dir")
parser.add_argument("--own_group", action="store_true")
parser.add_argument("--inject")
parser.add_argument("--preempt_at", type=int)
args = parser.parse_args()


def mask_some(samples):
    tokens = torch.stack(samples)
    tokens[:, random.randrange(8)], tokens[:, np.random.randint(8)] = 0, torch.randint(32, ())
    return tokens


if args.own_group:
    torch.distributed.init_process_group("gloo")
with seatrial.start_run(args.output_dir, device="cpu", seed=0, inject=args.inject) as run:
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = seatrial.distributed.wrap_model_for_ddp(GPT2LMHeadModel(config).to(run.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 2, 16)
    texts = list(torch.randint(32, (20, 8)))
    loader = DataLoader(texts, 2, sampler=DistributedSampler(texts), num_workers=1, collate_fn=mask_some)
    torch.manual_seed(run.world.rank)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    batches = run.batches(loader)
    for step in run.steps(16, save_every=4, world_sizes=[1, 2]):
        tokens = next(batches)
        if step == args.preempt_at:  # As a scheduler does it: from outside, and to the loader's worker too.
            subprocess.run(["bash", "-c", f"kill -TERM -- -{os.getpgrp()}"], start_new_session=True, check=True)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        run.log(loss=loss)

if run.world.rank == 0:
    model.module.save_pretrained(run.output_dir / "final")
