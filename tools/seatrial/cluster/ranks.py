# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Which rank am I, and where do the ranks meet, under any launcher."""

import collections
import contextlib
import re
import zlib
from collections.abc import Sequence

from seatrial.base.console import some
from seatrial.base.errors import Failure, UsageError
from seatrial.cluster.schedulers import SCHEDULERS, detect_scheduler, job_id
from seatrial.cluster.variables import STANDARD_VARIABLES, Env, Ranks, integer_variable, job_context
from seatrial.protocol import Kind

LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 32000)  # Below the ports that Linux hands to outgoing connections.


def detect_ranks(env: Env) -> Ranks:
    # Innermost launcher first: under mpiexec in an allocation, Slurm's ranks number its proxies.
    ranks = _standard(env) or _mpi(env) or scheduler_ranks(env) or Ranks()
    if ranks.rank >= ranks.size:
        raise UsageError(f"{ranks.source} give rank {ranks.rank} in a world of {ranks.size}")
    return ranks


def _standard(env: Env) -> Ranks | None:
    rank, size, local_rank, local_size = (integer_variable(env, name) for name in STANDARD_VARIABLES)
    if rank is None or size is None:
        return None
    # enroot's PyTorch hook and many job scripts copy the launcher's numbers, and leave this one out.
    if local_size is None and (launchers := _of_launcher(env)) and (launchers.rank, launchers.size) == (rank, size):
        local_rank, local_size = launchers.local_rank if local_rank is None else local_rank, launchers.local_size
    return Ranks(rank, size, local_rank or 0, local_size or (local_rank or 0) + 1, "RANK and WORLD_SIZE")


def _of_launcher(env: Env) -> Ranks | None:
    with contextlib.suppress(UsageError):  # It may tell too little, and the standard variables do without it.
        return _mpi(env) or scheduler_ranks(env)
    return None


def _mpi(env: Env) -> Ranks | None:
    rank = integer_variable(env, "OMPI_COMM_WORLD_RANK", "PALS_RANKID", "PMI_RANK")
    local_rank = integer_variable(
        env, "OMPI_COMM_WORLD_LOCAL_RANK", "PALS_LOCAL_RANKID", "PMI_LOCAL_RANK", "MPI_LOCALRANKID"
    )
    # srun's own PMI sets PMI_RANK, and no local rank.
    if rank is None or (local_rank is None and scheduler_ranks(env)):
        return None
    local_size = integer_variable(
        env, "OMPI_COMM_WORLD_LOCAL_SIZE", "PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE", "MPI_LOCALNRANKS"
    )
    size = integer_variable(env, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PALS_WORLD_SIZE") or job_context(env).world_size
    if size is None and local_size is not None:  # PALS may give only the ranks per node.
        size = local_size * len(detect_scheduler(env, LOOPBACK).hosts)
    if size is None:
        raise UsageError("mpiexec gave a rank but no world size. Start the job with `seatrial launch`.")
    local_size = local_size or -(-size // len(detect_scheduler(env, LOOPBACK).hosts))
    return Ranks(rank, size, rank % local_size if local_rank is None else local_rank, local_size, "mpiexec's variables")


def scheduler_ranks(env: Env) -> Ranks | None:
    """Where a scheduler's own launcher started this process."""
    return next(filter(None, (kind.ranks_in(env) for kind in SCHEDULERS)), None)


def step_hosts(env: Env) -> list[str] | None:
    """The hosts of these ranks, in order, where a scheduler lists them."""
    hosts = detect_scheduler(env, LOOPBACK).step_hosts()
    return None if hosts == [LOOPBACK] else hosts


def _step(env: Env) -> int:
    return sum(kind.step_in(env) or 0 for kind in SCHEDULERS)


def _mpi_launch(env: Env) -> str:
    return env.get("PALS_APID", "") + env.get("PMIX_NAMESPACE", "")


def master_address(env: Env, ranks: Ranks) -> str | None:
    if env.get("MASTER_ADDR"):
        return env["MASTER_ADDR"]
    if ranks.local_size == ranks.size:
        return LOOPBACK
    hosts = step_hosts(env)
    return detect_scheduler(env, LOOPBACK).address_of(hosts[0]) if hosts else None


def job_key(env: Env) -> str:
    """What all ranks of one launch agree on, and other launches do not share."""
    return job_context(env).run_id or f"{job_id(env)}/{_step(env)}/{_mpi_launch(env)}"


def master_port(env: Env, fallback_seed: int = 0) -> int:
    """The user's port, or one that follows from the job, so that neighbouring jobs differ."""
    if (port := integer_variable(env, "MASTER_PORT")) is not None:
        if not 0 < port < 65536:
            raise UsageError(f"MASTER_PORT must be from 1 to 65535, and is {port}")
        return port
    job = re.match(r"\d+", job_id(env) or "")
    # 97 is prime to the range, so jobs less than 12,000 apart never meet on their first step.
    seed = (int(job[0]) * 97 if job else fallback_seed) + _step(env) + zlib.crc32(_mpi_launch(env).encode())
    return _PORTS[seed % len(_PORTS)]


def shared_devices(devices: Sequence[tuple[str, str]]) -> Failure | None:
    """`devices` has each rank's host and the identity of its device. What all hosts do is a setting, and no fault."""
    crowded = {device: ranks for device, ranks in collections.Counter(devices).items() if device[1] and ranks > 1}
    if not crowded:
        return None
    hosts = list(dict.fromkeys(host for host, _ in crowded))
    message = (
        f"{max(crowded.values())} ranks share one device on {some(hosts)}. Each needs its own: check"
        " CUDA_VISIBLE_DEVICES and the job's GPUs, or start fewer ranks."
    )
    is_everywhere = len(hosts) == len({host for host, _ in devices})
    return UsageError(message) if is_everywhere else Failure(message, kind=Kind.DEVICE, hosts=hosts)


def device_index(local_rank: int, visible_devices: int) -> int | None:
    """With `--gpus-per-task=1` each rank sees only its own device. None: there are too few."""
    if visible_devices == 1:
        return 0
    return local_rank if local_rank < visible_devices else None
