# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""How many cores a process may really use."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path


def affinity() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return all_cpus()


def all_cpus() -> list[int]:
    return list(range(os.cpu_count() or 1))


def cores(cpus: Sequence[int]) -> list[list[int]]:
    """`cpus` grouped by physical core: a second hardware thread adds little to a matmul."""
    groups: dict[str, list[int]] = {}
    for cpu in cpus:
        groups.setdefault(_siblings(cpu), []).append(cpu)
    return list(groups.values())


@functools.cache
def _siblings(cpu: int) -> str:
    return _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or str(cpu)


def cgroup_folders(controller: str, root: Path = Path("/")) -> list[Path]:
    """This process's cgroups and their parents, whose limits all bind it, for v1 and v2."""
    mount = root / "sys/fs/cgroup"
    folders = [mount, mount / controller]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [(mount / controller if controllers else mount) / each for each in (own, *own.parents)]
    return folders


def cpu_quota(root: Path = Path("/")) -> float | None:
    quotas = []
    for folder in cgroup_folders("cpu", root):
        words = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if len(words) == 2 and all(word.isdecimal() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limit(root: Path = Path("/")) -> int:
    names = ("memory.max", "memory.limit_in_bytes")
    texts = [_read(folder / name) for folder in cgroup_folders("memory", root) for name in names]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(text) for text in texts if text.isdecimal())])


def threads_per_rank(core_count: int, ranks_on_cores: int, quota: float | None, ranks_on_host: int) -> int:
    share = core_count // ranks_on_cores
    if quota is not None:
        share = min(share, int(quota / ranks_on_host))
    return max(1, share)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
