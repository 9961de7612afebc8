# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""It has none of the flags of seatrial's own cases."""

import argparse

import torch
import transformers
import words

import seatrial

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=4)
args = parser.parse_args()

with seatrial.start_run(name="word-forms", seed=0) as run:
    config = transformers.GPT2Config(vocab_size=128, n_positions=words.WIDTH, n_embd=32, n_layer=1, n_head=2)
    model = seatrial.distributed.wrap_model_for_ddp(transformers.GPT2LMHeadModel(config).to(run.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    run.track(model=model, optimizer=optimizer)
    tokens = words.sequences()[run.world.rank :: run.world.size].to(run.device)
    for _ in run.steps(args.steps):
        output = model(tokens, labels=tokens)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.history.count(tokens=tokens.numel())
        run.log(loss=output.loss, accuracy=(output.logits[:, :-1].argmax(-1) == tokens[:, 1:]).float().mean())
