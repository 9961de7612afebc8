# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Published facts about cloud instances and accelerators."""

import functools
from collections.abc import Mapping

from seatrial.base.errors import unknown
from seatrial.spec.records import DATA, Count, Record, T, find, load

DEVICE_CHOICES = ("auto", "cpu", "cuda", "xpu")


class Instance(Record, frozen=True):
    gpus: Count
    efa_devices: Count
    rdma: bool | None = None
    """Whether EFA can read GPU memory directly. None leaves it to libfabric."""


@functools.cache
def instances() -> dict[str, Instance]:
    return load(DATA / "instances.toml", dict[str, Instance])


def find_instance(name: str | None) -> Instance | None:
    """HyperPod's `ml.` prefix is optional."""
    return find(name.lower().removeprefix("ml."), instances()) if name else None


def require_instance(name: str) -> Instance:
    if instance := find_instance(name):
        return instance
    raise unknown("instance type", name, instances())


def published_peak_flops(device_name: str, dtype: str) -> float | None:
    peaks = entry_for(device_name, load(DATA / "peaks.toml", dict[str, dict[str, float]])) or {}
    return peaks[dtype] * 1e12 if dtype in peaks else None


def entry_for(device_name: str, table: Mapping[str, T]) -> T | None:
    """The entry whose words all stand in the device's name; the longest wins."""
    words = set(device_name.upper().replace("-", " ").split())
    matching = [name for name in table if set(name.upper().split()) <= words]
    return table[max(matching, key=len)] if matching else None
