# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What one step asks of a GPU: `python -m tests.null_cuda.step RANKS SCRIPT ARGUMENTS...`, under the null driver.

This process plays rank 0 of a job of that size, since no rank needs another under that driver. It counts from one
update of the weights to a later one, prints the means as JSON, and exits. The script must have 5 steps or more.
"""

import dataclasses
import json
import os
import runpy
import sys

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing._internal.distributed import fake_pg  # noqa: F401 - it registers the backend

from seatrial.cluster.variables import Ranks
from seatrial.distributed import runtime
from seatrial.distributed.rendezvous import JobStore
from tests.null_cuda import counters, values

WARM_UP, STEPS = 3, 2  # Making the optimizer's state counts as an update.
_GPUS_A_HOST = 8


def make_group(size):
    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(size)  # Or it would wait for a key from every 128th rank.
    dist.init_process_group("cpu:fake,cuda:nccl", store=dist.HashStore(), rank=0, world_size=size)


def pose_as_first_of(size):
    make_group(size)
    runtime.adopt_group = lambda _timeout: (JobStore(dist.HashStore()), Ranks())
    runtime.setup_torch("cuda")
    hosts = tuple(f"wren{rank // _GPUS_A_HOST}" for rank in range(size))
    runtime._world = dataclasses.replace(runtime.world(), size=size, local_size=min(size, _GPUS_A_HOST), hosts=hosts)
    values.supply()


def _waits_for_ranks():
    """A vote is cast from another thread, and counted a step later."""
    entered = runtime.tree().entered if runtime.is_set_up() else {}
    return sum(count for topic, count in entered.items() if topic != "stop vote")


def count_steps(steps=STEPS, more=dict):
    """`more` gives further figures at the end."""
    counts = []

    def note(optimizer, *_):
        if not isinstance(optimizer, torch.optim.Adam):  # But a container of them.
            return
        counts.append(counters() | {"waits for ranks": _waits_for_ranks()})
        if len(counts) < WARM_UP + steps:
            return
        means = {name: (counts[-1][name] - count) / steps for name, count in counts[WARM_UP - 1].items()}
        memory = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
        print(json.dumps(means | memory | more()), flush=True)
        os._exit(0)

    register_optimizer_step_post_hook(note)


def main(size, script, *arguments):
    from seatrial.kit import llama

    plans, plan_run = [], llama.plan_run
    llama.plan_run = lambda *words: plans.append(plan_run(*words)) or plans[0]
    pose_as_first_of(int(size))
    count_steps(more=lambda: {"estimated": plans[0].total, "recompute": plans[0].recompute})
    sys.argv = [script, *arguments, "--dataset=builtin", "--tokenizer=bytes", "--checkpoint_freq=0"]
    runpy.run_path(script, run_name="__main__")
    sys.exit("the script ended before its steps were counted")


if __name__ == "__main__":
    main(*sys.argv[1:])
