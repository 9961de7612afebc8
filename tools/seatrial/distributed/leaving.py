# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Ends torch's process groups before Python does.

A thread of gloo's lets go of a collective's tensors just after the caller has gone on. If Python is shutting down by
then, the thread cannot have the interpreter's lock, and the process aborts although its work has passed.
"""

import contextlib
import sys
import time
from pathlib import Path

import torch.distributed as dist

_GLOO_WORKER = "(pt_gloo_runloop)"
_LONGEST_WAIT_SECONDS = 10


def end_groups() -> None:
    """The script's own too."""
    if hasattr(sys, "last_value"):  # After an uncaught exception, a group may hold a collective that never ends.
        return
    if dist.is_initialized():
        dist.destroy_process_group()
    # A group that a model still holds, as DDP does, keeps its threads.
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while _is_gloo_at_work() and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_gloo_at_work() -> bool:
    """On Linux. Reading a file releases the interpreter's lock, so a thread that waits for it counts as running."""
    for path in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            if f"{_GLOO_WORKER} R " in path.read_text(errors="replace"):
                return True
    return False
