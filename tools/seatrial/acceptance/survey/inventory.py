# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What each host is made of: for a vendor's ticket, and for comparing with an earlier result."""

import platform
from pathlib import Path
from typing import Any

import psutil

from seatrial.acceptance.orders import Seat
from seatrial.acceptance.stations import Station
from seatrial.base.console import size_text
from seatrial.cluster.ports import read

_DMI = Path("/sys/devices/virtual/dmi/id")


def read_hardware() -> dict[str, str]:
    """Linux lets only root read the machine's serial number, but anybody its asset tag."""
    found = {
        "machine": f"{read(_DMI / 'sys_vendor')} {read(_DMI / 'product_name')}".strip(),
        "serial": read(_DMI / "product_serial") or read(_DMI / "board_asset_tag"),
        "BIOS": read(_DMI / "bios_version"),
        "kernel": platform.release(),
        "memory": size_text(psutil.virtual_memory().total),
    }
    return {name: text for name, text in found.items() if text}


def inventory_of(facts: dict[str, dict[str, Any]], stations: dict[Seat, Station]) -> dict[str, dict[str, str]]:
    devices: dict[str, list[Station]] = {host: [] for host in facts}
    for seat, station in stations.items():
        devices.setdefault(seat.host, []).append(station)
    return {host: _of_host(facts.get(host), own) for host, own in devices.items()}


def _of_host(facts: dict[str, Any] | None, stations: list[Station]) -> dict[str, str]:
    found: dict[str, Any] = {}
    if stations:
        first = stations[0]
        nics = (
            f"{nic.name} {nic.model} {f'{8 * nic.line_rate:g} Gb/s' if nic.line_rate else ''} {nic.firmware}"
            for nic in first.nics
        )
        found |= {
            "devices": first.kind if first.on_cpu else f"{len(stations)} x {first.name}",
            "device ids": ", ".join(filter(None, (station.identity for station in stations))),
            "NICs": ", ".join(" ".join(text.split()) for text in nics),
            "NIC ids": ", ".join(nic.identity for nic in first.nics),
            "switch": first.switch,
            **first.versions,
        }
    if facts:
        health = facts["gpu_health"] or {}
        found |= facts["hardware"] | {"Python": facts["python"], "driver": health.get("driver")}
        for name, field in {"device serials": "serial", "device firmware": "firmware", "watts": "power_limit"}.items():
            found[name] = ", ".join(dict.fromkeys(str(gpu[field]) for gpu in health.get("gpus", ()) if field in gpu))
        found |= facts["nccl_settings"] | facts["variables"]
    return {name: str(value) for name, value in found.items() if value}
