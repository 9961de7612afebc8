# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Describes a rank's device and its host's network."""

import os

import torch

from seatrial.acceptance.stations import Describe, Station
from seatrial.cluster import network, ports
from seatrial.cluster.schedulers import SCHEDULERS
from seatrial.distributed import device as devices
from seatrial.distributed.runtime import describe_world
from seatrial.probes.bench import Bench


def measure(bench: Bench, order: Describe) -> Station:
    world, device = bench.world, bench.world.device
    versions, topology = describe_world()
    return Station(
        device.type,
        devices.device_name(device),
        torch.get_num_threads(),
        torch.backends.cpu.get_cpu_capability(),
        devices.has_native_bf16(device),
        devices.identity_of(device),
        ports.pcie_rate(address) if (address := devices.pci_address(device)) else None,
        ([] if bench.on_cpu else ports.rdma_nics()) or _ethernet(order.address),
        next(filter(None, (kind.switch_in(os.environ) for kind in SCHEDULERS)), None),
        versions,
        topology,
        int(devices.memory_for_rank(device, world.local_size)),
        world.idle_accelerators,
    )


def _ethernet(address: str) -> list[ports.Nic]:
    # For a lone rank, setup_torch() has put loopback where the user named nothing.
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    name = named if named and named != network.interface_of("127.0.0.1") else network.interface_of(address)
    return [ports.ethernet_nic(name)] if name and not network.is_loopback(address) else []
