# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The facts about this host that no variable holds. Read once, so that the rest stays pure."""

import os
import shutil
import socket
from dataclasses import dataclass, field
from pathlib import Path

from seatrial.cluster import cpus
from seatrial.cluster.schedulers import SCHEDULERS
from seatrial.cluster.variables import Env, job_context
from seatrial.spec.site import load_sites

NODE_NAME = "SEATRIAL_NODE_NAME"
"""The manifests set it to the pod's node."""
_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Machine:
    hostname: str
    cores: int = 1
    cpu_quota: float | None = None
    instance_type: str | None = None
    efa_devices: int = 0
    marker_files: frozenset[str] = field(default_factory=frozenset)
    schedulers: frozenset[str] = field(default_factory=frozenset)
    """Those whose submit command is installed."""


def read_machine(root: Path = Path("/")) -> Machine:
    markers = {name for site in load_sites().values() for name in site.marker_files}
    drivers = (device / "device/driver" for device in (root / "sys/class/infiniband").glob("*"))
    return Machine(
        hostname=socket.gethostname(),
        cores=len(cpus.cores(cpus.affinity())),
        cpu_quota=cpus.cpu_quota(root),
        instance_type=_instance_type(root / "sys/devices/virtual/dmi/id"),
        efa_devices=sum(driver.resolve().name == "efa" for driver in drivers),
        marker_files=frozenset(name for name in markers if (root / name.lstrip("/")).exists()),
        schedulers=frozenset(
            kind.name for kind in SCHEDULERS if kind.submit_command and shutil.which(kind.submit_command)
        ),
    )


def usable_gpu_files(env: Env, root: Path = Path("/")) -> int:
    """NVIDIA's and AMD's GPUs that this process may open, without asking torch. A cgroup lists those that it denies."""
    if any(env.get(name) in ("", "-1") for name in _VISIBLE_DEVICES):
        return 0
    has_amd = _opens(root / "dev/kfd")
    return sum(map(_opens, root.glob("dev/dri/renderD*" if has_amd else "dev/nvidia[0-9]*")))


def _opens(path: Path) -> bool:
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError:
        return False
    return True


def host_name() -> str:
    """As the scheduler lists this host, where our launcher says: its own name may not suit --exclude."""
    return job_context(os.environ).host or socket.gethostname()


def node_name() -> str:
    """Of the machine, where a platform starts each launcher. A pod's own name says nothing of it."""
    return os.environ.get(NODE_NAME) or os.environ.get("SLURMD_NODENAME") or host_name()


def _instance_type(dmi: Path) -> str | None:
    # DMI needs no network, unlike the metadata service, which pods often cannot reach.
    try:
        on_ec2 = (dmi / "sys_vendor").read_text().strip() == "Amazon EC2"
        return (dmi / "product_name").read_text().strip() if on_ec2 else None
    except OSError:
        return None
