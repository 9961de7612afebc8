# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Published facts about cloud instances and accelerators."""

import functools
from collections.abc import Mapping
from typing import Annotated

import msgspec

from seatrial.base.errors import UsageError, suggestion
from seatrial.spec.records import DATA, Count, Positive, Record, T, load

DEVICE_CHOICES = ("auto", "cpu", "cuda", "xpu")

RESOURCE_NAME = r"[a-z0-9][a-z0-9.-]*/[A-Za-z0-9][A-Za-z0-9_.-]*"
Resources = dict[Annotated[str, msgspec.Meta(pattern=rf"^{RESOURCE_NAME}\Z")], Positive]
"""What a pod asks a device plugin for, besides GPUs and EFA."""


class Instance(Record, frozen=True):
    gpus: Count
    efa_devices: Count = 0
    rdma: bool | None = None
    """Whether EFA can read GPU memory directly. None leaves it to libfabric."""
    resources: Resources = {}


@functools.cache
def instances() -> dict[str, Instance]:
    return load(DATA / "instances.toml", dict[str, Instance])


def find_instance(name: str | None, of_site: Mapping[str, Instance] | None = None) -> Instance | None:
    """A site's own table wins. HyperPod's `ml.` prefix is optional."""
    known = {_plain(key): each for key, each in (*instances().items(), *(of_site or {}).items())}
    return known.get(_plain(name)) if name else None


def require_instance(name: str, of_site: Mapping[str, Instance]) -> Instance:
    if instance := find_instance(name, of_site):
        return instance
    known = [*of_site, *instances()]
    raise UsageError(
        f"unknown instance type {name!r}.{suggestion(name, known)} Choose from: {', '.join(known)}. To add one, give"
        " your site's file a table for it."
    )


def instance_labels(name: str, of_site: Mapping[str, Instance]) -> list[str]:
    """What Kubernetes may call such a node. Other clouds' names have capitals."""
    stated = [key for key in of_site if _plain(key) == _plain(name)]
    return list(dict.fromkeys([*stated, _plain(name), f"ml.{_plain(name)}"]))


def _plain(name: str) -> str:
    return name.lower().removeprefix("ml.")


def published_peak_flops(device_name: str, dtype: str) -> float | None:
    peaks = entry_for(device_name, load(DATA / "peaks.toml", dict[str, dict[str, float]])) or {}
    return peaks[dtype] * 1e12 if dtype in peaks else None


def entry_for(device_name: str, table: Mapping[str, T]) -> T | None:
    """The entry whose words all stand in the device's name; the longest wins."""
    words = set(device_name.upper().replace("-", " ").split())
    matching = [name for name in table if set(name.upper().split()) <= words]
    return table[max(matching, key=len)] if matching else None
