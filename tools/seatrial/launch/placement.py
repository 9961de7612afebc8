# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Which hosts run how many ranks, and through which launcher. Pure."""

from dataclasses import dataclass, field, replace

from seatrial.base.console import some
from seatrial.base.errors import UsageError
from seatrial.cluster.hostlist import short_name
from seatrial.cluster.ranks import LOOPBACK
from seatrial.cluster.schedulers import SCHEDULERS
from seatrial.cluster.variables import job_context
from seatrial.launch.options import ANYWHERE, MAX_RANKS_PER_NODE, LaunchOptions
from seatrial.launch.rendezvous import Rendezvous, find_rendezvous, stated_ranks_per_node
from seatrial.launch.system import System

HERE = "here"
"""In place of torchrun, for ranks that need no rendezvous."""


@dataclass(frozen=True)
class Placement:
    launcher: str
    hosts: list[str]
    per_node: int
    spares: list[str] = field(default_factory=list)
    rendezvous: Rendezvous | None = None

    @property
    def world_size(self) -> int:
        return self.per_node * (self.rendezvous.nodes if self.rendezvous else len(self.hosts))

    @property
    def is_local(self) -> bool:
        """Whether this launcher starts ranks on its own host alone."""
        return self.launcher in ("torchrun", HERE)

    @property
    def is_one_machine(self) -> bool:
        """Whether no rank needs the network to reach another."""
        return self.world_size == self.per_node

    def stays_on(self, hostname: str) -> bool:
        """Whether this launcher, on `hostname`, starts no rank elsewhere."""
        return self.is_local or [short_name(host) for host in self.hosts] == [short_name(hostname)]

    @property
    def leads(self) -> bool:
        """Whether this launcher speaks for the job."""
        return self.rendezvous is None or self.rendezvous.node_rank == 0

    def host_by_rank(self) -> dict[int, str]:
        """The ranks that this launcher starts."""
        first = self.rendezvous.node_rank * self.per_node if self.rendezvous else 0
        return {first + rank: self.hosts[rank // self.per_node] for rank in range(self.per_node * len(self.hosts))}


def place(system: System, options: LaunchOptions) -> Placement:
    if options.spares and not (options.auto_retry or options.preflight):
        raise UsageError("--spares holds hosts back for --auto-retry, so it needs that option too, or --preflight")
    if options.local:
        return _place_here(system, options)
    if rendezvous := find_rendezvous(system):
        return _place_at_rendezvous(system, options, rendezvous)
    slots = _available(system)
    hosts = list(slots)
    if options.nproc:
        options = _with_total(options, options.nproc, max(1, len(hosts) - options.spares), system.accelerators)
    earlier_size = job_context(system.env).nodes
    nodes = options.nodes or earlier_size or max(1, len(hosts) - options.spares)
    if earlier_size:  # A resubmitted job has extra hosts, which may all be good.
        options = replace(options, spares=max(0, len(hosts) - nodes))
    if nodes + options.spares > len(hosts):
        spares = f" and {options.spares} spare" if options.spares else ""
        where = str(options.hostfile) if system.listed else "the allocation"
        raise UsageError(f"asked for {nodes} nodes{spares}, but {where} has {len(hosts)}: {some(hosts)}")
    per_node = _ranks_per_node(system, options, {host: slots[host] for host in hosts[: nodes + options.spares]})
    launcher = _launcher(system, options, hosts[: nodes + options.spares])
    return Placement(launcher, hosts[:nodes], per_node, hosts[nodes : nodes + options.spares])


def _with_total(options: LaunchOptions, total: int, hosts: int, accelerators: int) -> LaunchOptions:
    """Where nothing else says how, the ranks fill each host's accelerators, or spread over as many hosts as can be."""
    nodes, per_node = options.nodes, options.nproc_per_node
    if not (nodes or per_node):
        shares = [count for count in range(1, min(total, MAX_RANKS_PER_NODE) + 1) if total % count == 0]
        shares = [count for count in shares if total // count <= hosts] or [total]
        per_node = max((count for count in shares if count <= accelerators), default=shares[0])
    per_node = per_node or max(1, total // (nodes or 1))
    nodes = nodes or total // per_node
    if nodes * per_node != total:
        asked = {"nodes": options.nodes, "ranks a node": options.nproc_per_node}
        stated = " and ".join(f"{count} {what}" for what, count in asked.items() if count)
        raise UsageError(f"--nproc {total} does not go with {stated}: every node gets the same number of ranks")
    return replace(options, nodes=nodes, nproc_per_node=per_node)


def _place_here(system: System, options: LaunchOptions) -> Placement:
    if options.hostfile or options.launcher or options.nodes not in (None, 1):
        raise UsageError("only this host is checked here, so --nodes, --hostfile and --launcher do not apply")
    return Placement(HERE, [system.machine.hostname], options.nproc_per_node or system.accelerators or 1)


def _available(system: System) -> dict[str, int | None]:
    scheduler = system.scheduler
    slots = system.listed or {host: scheduler.slots.get(host) for host in scheduler.hosts}
    if system.listed and scheduler.launcher:
        ours = {short_name(host): host for host in scheduler.hosts}
        if foreign := [host for host in slots if short_name(host) not in ours]:
            raise UsageError(f"the host file names {some(foreign)}, but the allocation has {some(scheduler.hosts)}")
        slots = {ours[short_name(host)]: count for host, count in slots.items()}
    excluded = set(map(short_name, job_context(system.env).exclude.split(",")))
    return {host: slots[host] for host in scheduler.in_rank_order(list(slots)) if short_name(host) not in excluded}


def _ranks_per_node(system: System, options: LaunchOptions, slots: dict[str, int | None]) -> int:
    fewest = min((count for count in slots.values() if count), default=None)
    tasks = system.scheduler.tasks_per_node
    stated = options.nproc_per_node or stated_ranks_per_node(system)
    wanted = stated or min(filter(None, (system.accelerators, fewest)), default=tasks or 1)
    if wanted > MAX_RANKS_PER_NODE:
        source = f"{options.hostfile} gives each host at least" if system.listed else "the allocation asks for"
        raise UsageError(
            f"{source} {wanted:,} slots, and the limit is {MAX_RANKS_PER_NODE:,} ranks on a host. Pass -n."
        )
    if not stated:
        _require_equal_gpus({host: count for host, count in system.scheduler.gpus.items() if host in slots})
    limits = {"slots": fewest, "CPUs": system.scheduler.cpus_per_node}
    for what, limit in limits.items():
        if limit and wanted > limit:
            raise UsageError(
                f"asked for {wanted} ranks per node, but a node of the allocation has {limit} {what}. Ask for whole"
                f" nodes, under Slurm with --exclusive, or pass -n {limit}."
            )
    return wanted


def _require_equal_gpus(gpus: dict[str, int]) -> None:
    most = max(gpus.values(), default=0)
    if fewer := [f"{count} on {host}" for host, count in gpus.items() if count < most]:
        raise UsageError(
            f"the job has {most} GPUs on some hosts, but {some(fewer)}, and every host runs the same number of ranks."
            " Ask for them with --gpus-per-node, or leave those hosts out with --exclude."
        )


def _launcher(system: System, options: LaunchOptions, hosts: list[str]) -> str:
    scheduler = system.scheduler
    only_here = len(hosts) == 1 and short_name(hosts[0]) in ("localhost", LOOPBACK, short_name(system.machine.hostname))
    launcher = options.launcher or (system.site.launcher if system.site.scheduler in (None, scheduler.name) else None)
    if launcher is None:
        lacks_mpi = scheduler.launcher == "mpiexec" and not system.mpi
        own = None if lacks_mpi else scheduler.launcher
        launcher = own or ("torchrun" if only_here else "mpiexec")
    if launcher not in (scheduler.launcher, *ANYWHERE):
        owner = next(kind for kind in SCHEDULERS if kind.launcher == launcher)
        raise UsageError(f"{launcher} needs a {owner.name} allocation. Use {owner.submit_command} first.")
    if launcher == "torchrun" and not only_here:
        raise UsageError(
            f"torchrun starts ranks on this host only, and the job has {some(hosts)}. Choose another --launcher, "
            "or start one launcher a node: srun --ntasks-per-node=1 seatrial launch ..."
        )
    if launcher == "torchrun" and options.container:
        raise UsageError("--container needs srun or mpiexec. Here, run seatrial inside the container.")
    return launcher


def _place_at_rendezvous(system: System, options: LaunchOptions, rendezvous: Rendezvous) -> Placement:
    if options.auto_retry or options.spares or options.hostfile or options.launcher not in (None, "torchrun"):
        raise UsageError(
            "the platform has started one launcher on each node, and it places and restarts them: "
            "--auto-retry, --spares, --hostfile and --launcher do not apply here"
        )
    if options.nodes not in (None, rendezvous.nodes):
        raise UsageError(f"asked for {options.nodes} nodes, but the job has {rendezvous.nodes}")
    if options.nproc:
        options = _with_total(replace(options, nodes=rendezvous.nodes), options.nproc, rendezvous.nodes, 0)
    per_node = options.nproc_per_node or stated_ranks_per_node(system) or system.accelerators or 1
    return Placement("torchrun", [system.machine.hostname], per_node, rendezvous=rendezvous)
