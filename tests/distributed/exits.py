# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Counts the exit codes of a script that makes its own gloo group and never destroys it.

`python -m tests.distributed.exits JOBS [--plain]`. The ranks fork from this process, and end as any Python program
does. Each core has a busy loop too, and gloo's threads have the lowest priority, so that they come late.
"""

import collections
import contextlib
import gc
import json
import os
import subprocess
import sys

import torch
import torch._dynamo
import torch.distributed as dist

import seatrial
import seatrial.training.loop
from tests.support import free_port

RANKS = 2


def become_rank(rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    dist.init_process_group("gloo")


def hold_back_threads(rank):
    cores = sorted(os.sched_getaffinity(0))
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(ProcessLookupError):  # The run's own threads are just ending.
            os.sched_setaffinity(thread, {cores[rank % len(cores)]})
            if thread != os.getpid():
                os.setpriority(os.PRIO_PROCESS, thread, 19)


if __name__ == "__main__":
    codes = collections.Counter()
    for core in sorted(os.sched_getaffinity(0))[:RANKS]:
        subprocess.Popen(["taskset", "-c", str(core), "sh", "-c", f"while kill -0 {os.getpid()} 2>&-; do :; done"])
    gc.freeze()
    for job in range(int(sys.argv[1])):
        port, children = free_port(), []
        for rank in range(RANKS):
            if child := os.fork():
                children.append(child)
                continue
            become_rank(rank, port)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))  # It keeps the group alive.
            with contextlib.nullcontext() if "--plain" in sys.argv else seatrial.start_run(f"out-{job}", device="cpu"):
                model(torch.ones(4)).sum().backward()
            hold_back_threads(rank)
            dist.all_reduce(torch.ones(4))
            sys.exit(0)
        codes.update(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children)
    print(json.dumps(codes))
