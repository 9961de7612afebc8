# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""torch's record of each collective. Only it knows what the device has begun: the host queues far ahead of that."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import torch

from seatrial.base.errors import Failure
from seatrial.base.files import write_atomically

# torch has no public way to its recorders. Each GPU backend has its own, and the others share one.
_NATIVE = torch._C._distributed_c10d
_RECORDERS = {"nccl": "_dump_nccl_trace", "xccl": "_dump_xccl_trace"}
_SHARED = "_dump_fr_trace"


def switch_on() -> None:
    """Call before the first group is made."""
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")  # Without it, no start is recorded.


def unfinished(backend: str) -> list[dict[str, Any]]:
    """The collectives that are queued on the device, oldest first, and whether each has begun."""
    read = getattr(_NATIVE, f"{_RECORDERS.get(backend, _SHARED)}_json", None)
    entries = json.loads(read()).get("entries", []) if read else []
    return [
        {"name": f"{entry['profiling_name']} {entry['collective_seq_id']}", "begun": entry["state"] == "started"}
        for entry in entries
        if entry["state"] != "completed" and not entry["retired"]
    ]


def dump(backend: str, path: Path) -> None:
    """For torch's `torchfrtrace`."""
    if read := getattr(_NATIVE, _RECORDERS.get(backend, _SHARED), None):
        with contextlib.suppress(Failure):  # The file system may be what hangs, and the hang is the news.
            write_atomically(path, read())
