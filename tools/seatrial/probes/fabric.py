# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Which network NCCL chose, by its log."""

import os
import re

from seatrial.acceptance.checks.transport import AskTransport, Transport
from seatrial.cluster import nccl, ports
from seatrial.cluster.machine import read_machine
from seatrial.cluster.sites import own_instances
from seatrial.distributed.device import pci_address
from seatrial.probes.bench import Bench
from seatrial.spec.hardware import find_instance


def measure(bench: Bench, request: AskTransport) -> Transport:
    instance = find_instance(read_machine().instance_type, own_instances(os.environ))
    nics = nccl.training_nics(ports.fast_ports(), nccl.nccl_settings())
    fast = next((nic.fabric for nic in nics), "EFA" if instance and instance.efa_devices > 1 else None)
    log, address = bench.nccl_log.text(), pci_address(bench.world.device)
    return Transport(
        transport_in(log),
        fast,
        gpudirect_in(log),
        has_peer_memory=(ports.SYS / "module/nvidia_peermem").exists(),
        is_behind_iommu=bool(address and ports.is_behind_iommu(address)),
        crosses_hosts_by_nvlink="via P2P/MNNVL" in log and len(set(bench.world.hosts)) > 1,
        is_behind_acs=bool(address and ports.is_behind_acs(address)),
        nics=nics_in(log),
    )


def nics_in(log: str) -> list[str]:
    """The verbs devices that NCCL has opened. One that writes straight to a GPU has a twin, whose name ends in _dma."""
    listed = " ".join(re.findall(r"NET/IB : Using(.+?); OOB", log))
    merged = re.findall(r"\[\d+\] ?([\w+.-]+):", listed)
    return sorted({name.removesuffix("_dma") for each in merged for name in each.split("+")})


def gpudirect_in(log: str) -> bool | None:
    """By what it receives. On some healthy hosts, NCCL sends through the host's memory by choice."""
    connections = re.findall(r"\[receive\] via NET/(.+)", log)
    return any("/GDRDMA" in each for each in connections) if connections else None


def transport_in(log: str) -> str | None:
    # The NET/IB lines also appear when NCCL falls back, so only its final choice counts.
    networks = re.findall(r"Using network (.+)", log)
    provider = re.search(r"Selected provider is (\w+)", log, re.IGNORECASE)
    if not networks:
        return None
    network = str(networks[-1]).strip()
    return f"{network} ({provider[1]})" if provider and "Socket" not in network else network
