# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The counts of `tests.null_cuda.step` for torchtitan: Llama 3.1 8B as rank 0 of 8, with no recomputation."""

import os
import types

import torch.distributed as dist

from tests.benchmarks import stock_titan
from tests.null_cuda.step import WARM_UP, count_steps, make_group

RANKS, STEPS = 8, 10  # It reads its metrics at every tenth.
RUN = types.SimpleNamespace(
    model="llama3_1_8b",
    parameters=8_030_261_248,
    vocab_size=128_256,
    max_context_width=8192,
    train_batch_size=1,
    max_steps=WARM_UP + STEPS + 1,
    bf16=True,
    compile=True,
    activation_checkpointing=False,
)


def as_by_default(config):
    """But for CUDA graphs, which the null driver cannot capture."""
    config.metrics.log_freq = STEPS
    config.training.disable_cuda_graphs = True


os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(RANKS))
make_group(RANKS)
dist.init_process_group = lambda *_, **__: None
count_steps(STEPS)
stock_titan.train(RUN, as_by_default)
