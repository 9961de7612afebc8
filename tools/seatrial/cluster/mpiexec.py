# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A launch across hosts, and its command line for each kind of mpiexec. Pure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

HOSTFILE = "<hostfile>"
"""Stands for a file of the chosen hosts, where they are too many for one argument."""
_MAX_HOSTS_ARGUMENT = 32_000
_OPEN_MPI_LIST = "OMPI_MCA_mca_base_env_list"
_OF_HOST_OR_LAUNCHER = re.compile(r"HOST|HOSTNAME|PWD|OLDPWD|_|(OMPI|PMIX|PRTE|SLURMD?|SSH)_\w+")


@dataclass(frozen=True)
class Step:
    hosts: list[str]
    per_node: int
    cpu_bind: str = "auto"
    cores: int = 1
    """Of one host."""
    mpi: str | None = None
    ends_together: bool = False
    auto_resume: bool = False

    @property
    def size(self) -> int:
        return self.per_node * len(self.hosts)

    def host_argument(self, suffix: str = "") -> str:
        text = ",".join(host + suffix for host in self.hosts)
        return text if len(text) <= _MAX_HOSTS_ARGUMENT else HOSTFILE

    def hostfile_text(self) -> str:
        slots = f" slots={self.per_node}" if self.mpi == "openmpi" else ""
        return "".join(f"{host}{slots}\n" for host in self.hosts)


def mpiexec_line(step: Step) -> list[str]:
    size, per_node, cores = str(step.size), str(step.per_node), step.cores // step.per_node
    how = "none" if step.cpu_bind == "auto" and not cores else step.cpu_bind
    hosts = step.host_argument(f":{per_node}" if step.mpi == "openmpi" else "")
    if step.mpi == "pals":
        kind, _, depth = (f"depth:{cores}" if how == "auto" else how).partition(":")
        binding = ["--cpu-bind", "depth", "--depth", depth] if kind == "depth" and depth else ["--cpu-bind", how]
        where = ["--hostfile" if hosts == HOSTFILE else "--hosts", hosts]
        # PALS would copy the interpreter to each node, away from its virtual environment.
        return ["mpiexec", "--envall", "--no-transfer", "-n", size, "--ppn", per_node, *where, *binding]
    if step.mpi == "openmpi":
        mapping = f"ppr:{per_node}:node" + (f":PE={cores}" if how == "auto" else "")
        where = ["--hostfile" if hosts == HOSTFILE else "--host", hosts]
        binding = ["--map-by", mapping, "--bind-to", "core" if how == "auto" else how]
        # It would count a scheduler's slots, which may be one a host. We have counted already.
        return ["mpiexec", "-n", size, *where, *binding, "--oversubscribe"]
    where = ["-f" if hosts == HOSTFILE else "-hosts", hosts]
    return ["mpiexec", "-n", size, "-ppn", per_node, *where, "-bind-to", f"core:{cores}" if how == "auto" else how]


def forwarding(mpi: str | None, env: Mapping[str, str]) -> dict[str, str]:
    """What to add to `env`, so that all of it reaches other hosts. Open MPI passes on only what is named."""
    if mpi != "openmpi":
        return {}
    names = [name for name in env if name.isidentifier() and not _OF_HOST_OR_LAUNCHER.fullmatch(name)]
    return {_OPEN_MPI_LIST: ";".join(filter(None, (*names, env.get(_OPEN_MPI_LIST))))}


def mpi_flavour(version_text: str) -> str:
    text = version_text.lower()
    if "open mpi" in text or "openrte" in text:
        return "openmpi"
    # PALS does not give its name. Intel MPI is a hydra.
    return "pals" if "pals" in text or text.startswith("mpiexec version") else "hydra"
