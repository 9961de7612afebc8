# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Describes a rank's device and its host's network."""

import os

import torch

from seatrial.acceptance.stations import Describe, Station
from seatrial.cluster import network, ports
from seatrial.cluster.schedulers import SCHEDULERS
from seatrial.distributed.device import device_name, has_native_bf16
from seatrial.distributed.runtime import describe_world
from seatrial.probes.bench import Bench


def measure(bench: Bench, order: Describe) -> Station:
    device = bench.world.device
    properties = None if bench.on_cpu else torch.get_device_module(device).get_device_properties(device)
    versions, topology = describe_world()
    return Station(
        device.type,
        device_name(device),
        torch.get_num_threads(),
        torch.backends.cpu.get_cpu_capability(),
        has_native_bf16(device),
        str(getattr(properties, "uuid", "")),
        _pcie_rate(properties),
        ([] if bench.on_cpu else ports.rdma_nics()) or _ethernet(order.address),
        next(filter(None, (kind.switch_in(os.environ) for kind in SCHEDULERS)), None),
        versions,
        topology,
    )


def _pcie_rate(properties: object) -> float | None:
    domain, bus, slot = (getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device"))
    return None if bus is None else ports.pcie_rate(f"{domain:04x}:{bus:02x}:{slot:02x}.0")


def _ethernet(address: str) -> list[ports.Nic]:
    # For a lone rank, setup_torch() has put loopback where the user named nothing.
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    name = named if named and named != network.interface_of("127.0.0.1") else network.interface_of(address)
    return [ports.ethernet_nic(name)] if name and not network.is_loopback(address) else []
