# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Jobs in which a platform starts one launcher on each node, and says so in torchrun's variables. Pure."""

import re
from dataclasses import dataclass

from seatrial.base.errors import UsageError
from seatrial.cluster.ranks import LOOPBACK, detect_ranks, master_address, master_port, scheduler_ranks
from seatrial.cluster.variables import Env, integer_variable
from seatrial.launch.options import MAX_RANKS_PER_NODE
from seatrial.launch.system import System

_DEFAULT_PORT, _DEFAULT_RENDEZVOUS_PORT = 29500, 29400
# These become our own command line. Any other reaches torchrun as it is.
_TAKEN = ("NNODES", "NPROC_PER_NODE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT", "STANDALONE")
_TAKEN_RENDEZVOUS = ("RDZV_BACKEND", "RDZV_ENDPOINT", "RDZV_ID", "RDZV_CONF")
_NAME_THE_PROGRAM = "Unset it, and give the whole command: seatrial launch python3 -m package"
_REFUSED = {
    "MAX_RESTARTS": "Set it to 0, and let the platform restart the pods: a run resumes from its checkpoint.",
    **dict.fromkeys(("MODULE", "NO_PYTHON", "RUN_PATH"), _NAME_THE_PROGRAM),
}


@dataclass(frozen=True)
class Rendezvous:
    """Where the launchers meet when a platform has started one on each node, as Kubernetes does."""

    nodes: int
    node_rank: int
    master: str
    port: int


def find_rendezvous(system: System) -> Rendezvous | None:
    env = system.env
    for name, advice in _REFUSED.items():
        if env.get(f"PET_{name}", "0") not in ("", "0"):
            raise UsageError(f"seatrial launch cannot honour PET_{name}={env[f'PET_{name}']}. {advice}")
    if env.get("PET_NNODES"):
        return _of_operator(env)
    if scheduler_ranks(env):
        tasks = detect_ranks(env)
        if tasks.local_size > 1:
            raise UsageError(f"srun started {tasks.local_size} launchers on this node. Use --ntasks-per-node=1.")
        return Rendezvous(tasks.size, tasks.rank, master_address(env, tasks) or LOOPBACK, master_port(env))
    return None


def stated_ranks_per_node(system: System) -> int | None:
    """None leaves it to the number of accelerators."""
    stated = system.env.get("PET_NPROC_PER_NODE", "").strip().lower()
    if stated in ("", "auto", "gpu", "cuda", "xpu"):
        return None
    if stated == "cpu":
        return system.machine.cores
    if not (stated.isdecimal() and 1 <= float(stated) <= MAX_RANKS_PER_NODE):
        choices = f"auto, gpu, xpu, cpu or a number from 1 to the limit of {MAX_RANKS_PER_NODE:,}"
        raise UsageError(f"PET_NPROC_PER_NODE must be {choices}, and is {stated[:40]!r}")
    return int(stated)


def is_taken_by_us(variable: str) -> bool:
    return variable.startswith("PET_") and variable[4:] in (*_TAKEN, *_TAKEN_RENDEZVOUS)


def _of_operator(env: Env) -> Rendezvous:
    least, _, most = env["PET_NNODES"].strip().partition(":")
    if most not in ("", least):
        raise UsageError(
            f"PET_NNODES={least}:{most} asks for an elastic job, and seatrial launch needs a fixed size. Make the least"
            " and the most replicas equal."
        )
    nodes = integer_variable({"PET_NNODES": least}, "PET_NNODES") or 1
    node_rank = integer_variable(env, "PET_NODE_RANK", "JOB_COMPLETION_INDEX")
    if node_rank is None and nodes > 1 and env.get("PET_RDZV_BACKEND", "static") != "static":
        raise UsageError(
            f"with PET_RDZV_BACKEND={env['PET_RDZV_BACKEND']} no node is told its rank. Set PET_NODE_RANK from the"
            " pod's index, as the shipped manifests do."
        )
    if endpoint := re.fullmatch(r"\[?(.+?)\]?(?::(\d{1,5}))?", env.get("PET_RDZV_ENDPOINT", "")):
        return Rendezvous(nodes, node_rank or 0, endpoint[1], int(endpoint[2] or _DEFAULT_RENDEZVOUS_PORT))
    master = env.get("PET_MASTER_ADDR") or env.get("MASTER_ADDR") or (LOOPBACK if nodes == 1 else None)
    if master is None:
        raise UsageError("PET_NNODES is set, so PET_MASTER_ADDR must name node 0")
    port = integer_variable(env, "PET_MASTER_PORT", "MASTER_PORT") or _DEFAULT_PORT
    return Rendezvous(nodes, node_rank or 0, master, port)
