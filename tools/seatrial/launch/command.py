# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The launcher's command line and environment. Pure."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from seatrial.base.errors import UsageError
from seatrial.base.secrets import command_text
from seatrial.cluster.cpus import threads_per_rank
from seatrial.cluster.hostlist import short_name
from seatrial.cluster.mpiexec import Step, mpiexec_line
from seatrial.cluster.ranks import LOOPBACK, master_port
from seatrial.cluster.schedulers import without_presets
from seatrial.cluster.sites import site_variables
from seatrial.cluster.variables import STANDARD_VARIABLES, job_context
from seatrial.launch.options import LaunchOptions
from seatrial.launch.placement import HERE, Placement
from seatrial.launch.rendezvous import is_taken_by_us
from seatrial.launch.system import System
from seatrial.protocol import JobContext

TORCHRUN = "seatrial.distributed.torchrun"
# Left over from an outer launcher, these would outrank what ours sets.
_STALE = (*STANDARD_VARIABLES, "PMI_RANK", "PALS_RANKID", "OMPI_COMM_WORLD_RANK", "TORCHELASTIC_USE_AGENT_STORE")


@dataclass(frozen=True)
class Line:
    words: list[str]
    env: dict[str, str] = field(repr=False)
    hostfile: str = ""
    """The text of the file that HOSTFILE stands for."""
    supervised: bool = True
    """False where HyperPod restarts the step itself, and must see its failures."""
    hostfile_within: int = 0
    """The words up to here are the launcher's. The rest are the user's, and stay as they are."""
    mpi: str | None = None

    def __str__(self) -> str:
        return command_text(self.words)


def rank_line(
    system: System, options: LaunchOptions, placement: Placement, command: Sequence[str], *, auto_resume: bool = True
) -> Line:
    """Run `command` as every rank, each under a keeper that gives it the standard variables."""
    env, command = _environment(system, placement), system.on_hosts(command)
    python, *_ = keeper = system.on_hosts([system.python, "-m", "seatrial.launch.keeper"])
    if placement.is_local:
        env.setdefault("OMP_NUM_THREADS", str(_local_threads(system, placement)))
        keeper += [f"--cpu-bind={_local_binding(options.cpu_bind, placement.per_node)}", "--"]
        if placement.launcher == HERE:
            return Line([python, "-m", "seatrial.launch.here", str(placement.per_node), *keeper, *command], env)
        if not any(map(env.get, ("PET_LOG_DIR", "PET_TEE", "PET_REDIRECTS", "PET_LOCAL_RANKS_FILTER"))):
            env["PET_LOG_DIR"] = os.devnull  # Or torchrun leaves an empty folder in /tmp each time.
        # torchrun would read $$ and $local_rank in these as its own macros.
        escaped = [re.sub(r"\$(?=\$|\{?local_rank)|(?<=\$)\$", "$$", word) for word in command]
        return Line([python, *_torchrun(system, placement), *keeper[1:], *escaped], env)
    resumes = auto_resume and system.site.auto_resume and not options.auto_retry and placement.launcher != "mpiexec"
    step = replace(_step(system, placement, options.cpu_bind), ends_together=True, auto_resume=resumes)
    if resumes and step.cpu_bind == "auto":  # srun is told nothing of CPUs then.
        step, keeper = replace(step, cpu_bind="none"), [*keeper, "--cpu-bind=auto"]
    return replace(_across_hosts(system, placement, step, [*keeper, "--", *command], env), supervised=not resumes)


def host_line(system: System, placement: Placement, command: Sequence[str]) -> Line:
    """Run `command` once on each host, as it is."""
    placement = Placement(placement.launcher, placement.hosts, 1)
    env, command = _environment(system, placement), system.on_hosts(command)
    if placement.is_local:
        return Line(command, env)
    return _across_hosts(system, placement, _step(system, placement, "none"), command, env)


def _environment(system: System, placement: Placement) -> dict[str, str]:
    kept = without_presets(system.env).items()
    env = {name: value for name, value in kept if name not in _STALE and not is_taken_by_us(name)}
    env |= site_variables(system.site, system.machine, env)
    # The user's own names rank 0's usual host, perhaps on another network. It must not outlast a move of rank 0.
    usual = next(iter(system.listed or system.scheduler.hosts))
    if not placement.is_local and short_name(placement.hosts[0]) != short_name(usual):
        env.pop("MASTER_ADDR", None)
    # PALS tells a rank no world size. With the count of GPUs, a rank that finds none does not pass on the CPU.
    stated = job_context(env).gpus_per_node
    gpus = system.accelerators or None if stated is None else stated
    return env | JobContext(world_size=placement.world_size, gpus_per_node=gpus).encode() | {"PYTHONUNBUFFERED": "1"}


def _local_threads(system: System, placement: Placement) -> int:
    return threads_per_rank(system.machine.cores, placement.per_node, system.machine.cpu_quota, placement.per_node)


def _local_binding(how: str, per_node: int) -> str:
    if how not in ("auto", "none") and not re.fullmatch(r"list(:\d{1,5}(-\d{1,5})?(,\d{1,5}(-\d{1,5})?)*)+", how):
        raise UsageError(f"under torchrun, --cpu-bind is auto, none or like list:0-3:4-7, and not {how!r}")
    if how.startswith("list") and how.count(":") < per_node:
        raise UsageError(f"--cpu-bind has {how.count(':')} entries for {per_node} ranks")
    return how


def _torchrun(system: System, placement: Placement) -> list[str]:
    ranks = f"--nproc-per-node={placement.per_node}"
    if (rendezvous := placement.rendezvous) and rendezvous.nodes > 1:
        # A static rendezvous: node 0 hosts the store even if it does not know itself by that name.
        where = [f"--master-addr={rendezvous.master}", f"--master-port={rendezvous.port}"]
        return ["-m", TORCHRUN, ranks, f"--nnodes={rendezvous.nodes}", f"--node-rank={rendezvous.node_rank}", *where]
    # A platform's name for its only node may be a service's, or not yet known.
    address = LOOPBACK if rendezvous else system.env.get("MASTER_ADDR") or LOOPBACK
    port = rendezvous.port if rendezvous else master_port(system.env) if system.env.get("MASTER_PORT") else 0
    return ["-m", TORCHRUN, address, str(port), ranks]


def _step(system: System, placement: Placement, cpu_bind: str) -> Step:
    site = system.site
    suits_site = placement.per_node <= (site.accelerators or placement.per_node)
    if cpu_bind == "auto" and site.cpu_bind and suits_site and site.launcher in (None, placement.launcher):
        cpu_bind = site.cpu_bind
    mpi = system.mpi if placement.launcher == "mpiexec" else None
    return Step(placement.hosts, placement.per_node, cpu_bind, system.machine.cores, mpi)


def _across_hosts(system: System, placement: Placement, step: Step, command: list[str], env: dict[str, str]) -> Line:
    scheduler = system.scheduler
    if placement.launcher == scheduler.launcher:
        spread, env = scheduler.command_line(step), scheduler.launcher_environment(env, step)
    else:
        spread = mpiexec_line(step)
    words = [*spread, *system.container, *command]
    return Line(words, env, step.hostfile_text(), hostfile_within=len(spread), mpi=step.mpi)
