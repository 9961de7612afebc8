# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What a job costs in files and traffic: `python -m tests.benchmarks.start_up RANKS DEVICE` prints it as JSON.

Real ranks, 8 to a host, join, train a tiny FSDP model for two steps and save it. Each then reads the kernel's counts
for its own sockets. The watchdogs' polls, ours and NCCL's, are left out: they depend on how long this machine takes.
"""

import contextlib
import json
import os
import socket
import struct
import sys
from pathlib import Path

from tests.null_cuda import SUPPLY_VALUES
from tests.ranks import Job
from tests.support import FSDP

RANKS_A_HOST = 8
TINY = ("--hidden_width=32", "--num_heads=2", "--num_key_value_heads=2", "--intermediate_size=32", "--num_layers=1")
TINY += ("--max_context_width=8", "--train_batch_size=1", "--max_steps=2", "--checkpoint_freq=2", "--bf16=0")
# Where Linux's struct tcp_info has tcpi_bytes_acked, tcpi_bytes_received and tcpi_data_segs_out.
_TCP_INFO = struct.Struct("120xQQ20xI")
_COUNT_AT_THE_END = f"""
import os, socket
socket.gethostname = lambda: f"wren{{int(os.environ['RANK']) // {RANKS_A_HOST}}}"
from tests.benchmarks import start_up
start_up.count_before_the_verdict()
"""


def _connections():
    """For each TCP connection, by inode: the port at its far end, its bytes both ways, and the messages sent."""
    found = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError, struct.error), socket.socket(fileno=_socket_at(path)) as each:
            acked, received, sent = _TCP_INFO.unpack(
                each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            )
            found[path.stat().st_ino] = each.getpeername()[1], acked + received, sent
    return found


def _socket_at(path):
    if not path.is_socket():
        raise OSError
    return os.dup(int(path.name))


def count_before_the_verdict():
    from seatrial.distributed import runtime
    from seatrial.distributed.watchdog import Watchdog
    from seatrial.training.lifecycle import Lifecycle

    begin, finish, watchdogs = Watchdog.__init__, Lifecycle._finish, set()
    port = int(os.environ["MASTER_PORT"])

    def begin_and_note(*arguments):
        before = _connections()
        begin(*arguments)
        watchdogs.update(_connections().keys() - before.keys())

    def count_and_finish(run):
        runtime.barrier()
        connections = _connections()
        to_store = [each for inode, each in connections.items() if each[0] == port and inode not in watchdogs]
        counts = {
            "files": len(os.listdir("/proc/self/fd")),
            "sockets": len(connections),
            "bytes": sum(size for _, size, _ in connections.values()),
            "store requests": sum(requests for _, _, requests in to_store),
            "store bytes": sum(size for _, size, _ in to_store),
        }
        Path(f"counts-{run.world.rank}.json").write_text(json.dumps(counts))
        runtime.barrier()
        finish(run)

    Watchdog.__init__, Lifecycle._finish = begin_and_note, count_and_finish


def measure(size, device, before=""):
    def place(rank):
        local = {"LOCAL_RANK": rank % RANKS_A_HOST, "LOCAL_WORLD_SIZE": RANKS_A_HOST, "MASTER_ADDR": "127.0.0.1"}
        return local | {"TORCH_NCCL_COORD_CHECK_MILSEC": 3_000_000}

    before += _COUNT_AT_THE_END + (SUPPLY_VALUES if device == "cuda" else "")
    job = Job(size, FSDP, *TINY, f"--device={device}", f"--output_dir=out-{size}", env=place, before=before)
    job.finish(None if device == "cuda" else 0, seconds=1500)  # Under the null driver, the verdict is chance.
    assert Path(f"out-{size}/checkpoints/step-00000002/seatrial.json").exists(), job.output[-4000:]
    first, *others = ranks = [json.loads(Path(f"counts-{rank}.json").read_text()) for rank in range(size)]
    return {
        "most sockets of another rank": max(each["sockets"] for each in others),
        "requests to the store": sum(each["store requests"] for each in ranks),
        "KiB to and from the store": sum(each["store bytes"] for each in ranks) / 1024,
        "files of rank 0": first["files"],
        "KiB to and from rank 0": first["bytes"] / 1024,
    }


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]), sys.argv[2])))
