# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What a vendor needs to act on a finding: serial numbers, and the same test in its own tools. Pure."""

import shlex

from seatrial.acceptance.hosts.devices import Device
from seatrial.acceptance.judging.evidence import Evidence
from seatrial.acceptance.measurements import Rank
from seatrial.results.findings import Component, Finding
from seatrial.results.result import Check

_MOST_HOSTS = 8
_OF_A_DEVICE = ("compute", "patterns", "copies", "health")
_OF_THE_NETWORK = ("reach", "links")


def serials_of(evidence: Evidence, finding: Finding) -> list[str]:
    return [text for host in finding.hosts[:_MOST_HOSTS] for text in _serials_in(evidence, finding, host)]


def _serials_in(evidence: Evidence, finding: Finding, host: str) -> list[str]:
    facts, first = evidence.facts.get(host, {}), evidence.devices.get(Rank(host))
    found = [f"{host}: {facts.get('hardware', {}).get('serial') or 'its serial number could not be read'}"]
    if finding.component is Component.NIC and first:
        named = [nic for nic in first.nics if finding.subject.startswith(f"{nic.name} ")]
        return found + [f"{nic.name}: {nic.identity}" for nic in named or first.nics if nic.identity]
    # A maker's index need not be torch's, so a GPU is known by its place on the bus.
    serials = {gpu.get("address"): gpu.get("serial") for gpu in (facts.get("gpu_health") or {}).get("gpus", ())}
    for local_rank in finding.local_ranks:
        if (device := evidence.devices.get(Rank(host, local_rank))) and device.identity:
            serial = serials.get(device.identity.split()[-1])
            found.append(
                f"device of rank {local_rank}: " + (f"{serial} ({device.identity})" if serial else device.identity)
            )
    return found


def vendor_test(evidence: Evidence, check: Check, finding: Finding, hosts: list[str]) -> str:
    """`hosts` begin with the guilty, and go on with others to compare with. None means all."""
    procedure, on = check.data.get("procedure"), hosts or evidence.all_hosts
    device = evidence.devices.get(Rank(on[0])) or next(iter(evidence.devices.values()), None)
    if "site_check" in check.data:  # Only the site has its command.
        return ""
    if "folder" in check.data or procedure == "checkpoint":
        return _on(on[0], *fio_lines(check.data.get("folder", "."), evidence.header.plan.storage_size or 1 << 30))
    if device is None:
        return ""
    if procedure in _OF_A_DEVICE or check.name.startswith("gpu health") or finding.component is Component.DEVICE:
        return _on(on[0], _diagnosis(device))
    if procedure in _OF_THE_NETWORK or finding.component is Component.NIC:
        return _between(evidence, device, on, over_tcp=procedure == "reach", of_latency=check.name == "latency")
    if procedure == "inside" and not device.on_cpu:
        return _on(on[0], f"all_reduce_perf -b 1G -e 1G -g {evidence.per_node}")
    if procedure and device.type == "cuda":
        ranks = f"-np {len(on) * evidence.per_node} -N {evidence.per_node}"
        where = " -H " + shlex.quote(",".join(f"{host}:{evidence.per_node}" for host in hosts)) if hosts else ""
        return _on(on[0], f"mpirun {ranks}{where} all_reduce_perf -b 4K -e 1G -f 4 -g 1")
    return _between(evidence, device, on) if procedure else ""


def _on(host: str, *commands: str) -> str:
    return "\n".join((f"# On {' '.join(host.split())}", *commands))


def _diagnosis(device: Device) -> str:
    if device.on_cpu:
        return "stress-ng --matrix 0 --vm 1 --verify --metrics-brief --timeout 60"
    if device.type == "xpu":
        return "xpu-smi diag -l 3"
    return "rvs -d 3" if device.versions.get("rocm") else "dcgmi diag -r 3"


def _between(
    evidence: Evidence, device: Device, hosts: list[str], *, over_tcp: bool = False, of_latency: bool = False
) -> str:
    if not (partners := [host for host in (*hosts, *evidence.all_hosts) if host != hosts[0]]):
        return ""
    server = shlex.quote(partners[0])
    if over_tcp or not device.uses_rdma:
        return f"{_on(partners[0], 'iperf3 -s -1')}\n{_on(hosts[0], f'iperf3 -c {server} -P 4 -t 10 --bidir')}"
    fabric, measure = device.nics[0].fabric, "lat" if of_latency else "bw"
    tool = f"cxi_write_{measure}" if fabric == "Slingshot" else f"ib_write_{measure}"
    flags = "" if of_latency or fabric == "Slingshot" else " -s 1048576 -q 4 -D 10 --report_gbits"
    flags += " -c SRD" if fabric == "EFA" else ""

    # Which NIC serves a rank is NCCL's choice, so each is tried. Their names may differ between the hosts.
    def for_each_nic(host: str, command: str) -> str:
        nics = evidence.devices.get(Rank(host), device).nics
        return _on(host, f"for nic in {shlex.join(nic.name.partition(':')[0] for nic in nics)}; do {command}; done")

    test = f"{tool} -d $nic{flags}"
    return f"{for_each_nic(partners[0], test)}\n{for_each_nic(hosts[0], f'sleep 2; {test} {server}')}"


def fio_lines(folder: str, size: int) -> list[str]:
    """Not by --directory, since fio takes a colon in a path for a separator."""
    shared = f"--size={max(1, size >> 23)}M --direct=1 --time_based --runtime=10 --group_reporting --unlink=1"
    jobs = (("write", "1M", 8), ("read", "1M", 8), ("randread", "4k", 1))
    return [
        f"cd {shlex.quote(folder)} && fio --name=seatrial-fio --rw={how} --bs={block} --numjobs={count} {shared}"
        for how, block, count in jobs
    ]
