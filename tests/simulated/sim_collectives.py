# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The backend `simccl`: gloo on the tensors' host memory, and a log like NCCL's."""

import functools
import os
import warnings

import torch
import torch.distributed as dist
from sim_operators import run_on_host

_OPERATORS = (
    *("allreduce_", "allgather_", "_allgather_base_", "_reduce_scatter_base_", "broadcast_", "alltoall_base_"),
    *("send", "recv_", "scatter_", "allreduce_coalesced_", "allgather_into_tensor_coalesced_"),
    "reduce_scatter_tensor_coalesced_",
)
_libraries = []


def _backend(*arguments):
    return dist.ProcessGroupGloo(*arguments)


@functools.cache
def _write_log():
    if path := os.environ.get("NCCL_DEBUG_FILE"):
        with open(path.replace("%p", str(os.getpid())), "w") as log:
            log.write(os.environ.get("SIM_NCCL_LOG", "wren:1:1 [0] NCCL INFO Using network Socket") + "\n")


def _collective(operator, *args, **kwargs):
    _write_log()
    return run_on_host(operator, *args, **kwargs)


def install():
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # c10d has kernels of its own for this key.
        for name in _OPERATORS:
            kernel = functools.partial(_collective, getattr(torch.ops.c10d, name).default)
            library.impl(name, kernel, "PrivateUse1", allow_override=True)
    dist.Backend.register_backend("simccl", _backend, devices=["sim"])
