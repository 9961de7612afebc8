# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Everything that planning a launch needs to know, gathered in one place."""

import glob
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from seatrial.base.errors import Failure
from seatrial.cluster import network
from seatrial.cluster.hostfile import read_hostfile
from seatrial.cluster.machine import Machine, read_machine, usable_gpu_files
from seatrial.cluster.mpiexec import mpi_flavour
from seatrial.cluster.schedulers import Scheduler, allocated_gpus, detect_scheduler
from seatrial.cluster.sites import detect_site
from seatrial.cluster.variables import Env
from seatrial.launch.options import LaunchOptions
from seatrial.spec.hardware import find_instance
from seatrial.spec.site import Site

IMAGE_PREFIX = "/opt/seatrial"
IMAGE_PYTHON = f"{IMAGE_PREFIX}/bin/python"
_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dri/renderD*", "/dev/dxg")
_COUNT_DEVICES = "import torch; print(torch.accelerator.device_count())"


@dataclass(frozen=True)
class System:
    env: Env
    machine: Machine
    scheduler: Scheduler
    site: Site
    python: str = "python3"
    accelerators: int = 0
    mpi: str | None = None
    listed: dict[str, int | None] | None = None
    """The hosts of `--hostfile`."""
    container: Sequence[str] = ()
    """The words that put a rank into its image."""
    moved: tuple[Path, Path] | None = None
    """The environment, and its copy on each host."""

    @property
    def has_accelerators(self) -> bool:
        """With -n nobody has counted them, so the device files tell."""
        return bool(self.accelerators) or has_device_files()

    def addresses_from(self, other: str) -> list[str]:
        """By which the host `other` may reach this one. Its name may mean nothing there, or loopback."""
        theirs = network.resolve(self.scheduler.address_of(other))
        address = network.source_address(theirs) if theirs and not network.is_loopback(theirs) else None
        return [*([address] if address else []), self.machine.hostname]

    def on_hosts(self, command: Sequence[str]) -> list[str]:
        """`command`, with a program of the environment taken from its copy."""
        if not self.moved or self.moved[0] not in (program := Path(os.path.abspath(command[0]))).parents:
            return list(command)
        return [str(self.moved[1] / program.relative_to(self.moved[0])), *command[1:]]


def system_of(env: Env, machine: Machine, scheduler: Scheduler | None = None) -> System:
    """The part that follows from the environment and the tables."""
    scheduler = scheduler or detect_scheduler(env, machine.hostname)
    site, _ = detect_site(env, machine, scheduler)
    instance = find_instance(machine.instance_type, site.instances)
    # The tables describe whole compute nodes, and not a login node or a container.
    on_compute_node = scheduler.launcher or (site.accelerators and not site.scheduler)
    tabled = (site.accelerators, instance.gpus if instance else None) if on_compute_node else ()
    stated = (allocated_gpus(env), *tabled)
    accelerators = next((count for count in stated if count is not None), 0)
    return System(env, machine, scheduler, site, accelerators=accelerators, mpi=site.mpi)


def detect_system(options: LaunchOptions) -> System:
    python, machine = IMAGE_PYTHON if options.container else sys.executable, read_machine()
    scheduler = detect_scheduler(dict(os.environ), machine.hostname)
    if not options.local:
        scheduler = scheduler.for_launcher(options.nodes)
    system = replace(system_of(scheduler.env, machine, scheduler), python=python, container=options.container)
    if options.hostfile:
        system = replace(system, listed=read_hostfile(options.hostfile))
    # A stated count outranks what torch sees, so that a missing GPU shows.
    unstated = not system.accelerators and allocated_gpus(system.env) is None
    if unstated and not options.nproc_per_node and has_device_files():
        # The image has the only torch, and asking it would take a step of its own.
        system = replace(system, accelerators=usable_gpu_files(system.env) if options.container else _count_devices())
    if not (options.local or options.dry_run):
        system = replace(system, env={**system.env, **system.scheduler.job_facts().encode()})
    launchers = (options.launcher, system.site.launcher, system.scheduler.launcher)
    if system.mpi is None and (options.hostfile or "mpiexec" in launchers):
        system = replace(system, mpi=_installed_mpi())
    return system


def has_device_files() -> bool:
    return any(glob.glob(pattern) for pattern in _DEVICE_FILES)


def _count_devices() -> int:
    done = subprocess.run([sys.executable, "-c", _COUNT_DEVICES], capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failure(f"torch cannot count this host's devices: {done.stderr.strip()[-300:]}. Run `seatrial doctor`.")
    return int(done.stdout.split()[-1])


def _installed_mpi() -> str | None:
    if not shutil.which("mpiexec"):
        return None
    done = subprocess.run(["mpiexec", "--version"], capture_output=True, text=True, check=False)
    return mpi_flavour(done.stdout + done.stderr)
