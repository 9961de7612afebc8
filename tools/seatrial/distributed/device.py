# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Which device a rank computes on, and which backend goes with it."""

import platform
import time
from pathlib import Path

import torch
import torch.distributed as dist

from seatrial.base.errors import Failure, UsageError, unknown
from seatrial.cluster.cpus import memory_limit
from seatrial.cluster.machine import host_name, usable_gpu_files
from seatrial.cluster.ranks import device_index
from seatrial.cluster.schedulers import allocated_gpus
from seatrial.cluster.variables import Env, Ranks
from seatrial.protocol import Kind
from seatrial.spec.hardware import DEVICE_CHOICES

CPU = torch.device("cpu")
_OLDEST_TORCH = (2, 10)


def require_supported_torch() -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
        raise UsageError(f"seatrial needs torch 2.10 or later, and this is {torch.__version__}")


def backend_for(device_type: str) -> str | None:
    """The device's own backend, if this build has it."""
    try:
        backend = dist.get_default_backend_for_device(device_type)
    except ValueError:
        return None
    # torch lists gloo for a Mac's GPU, but gloo computes only on CPU tensors there.
    borrowed = device_type != CPU.type and backend == dist.get_default_backend_for_device(CPU)
    return None if borrowed or not dist.is_backend_available(backend) else backend


def group_backends(device: torch.device) -> str:
    """The default group has a CPU backend too, for a script's own CPU tensors."""
    if device == CPU:  # By its bare name: older torch gives "cpu:gloo" no default backend.
        return str(backend_for(CPU.type))
    return ",".join(f"{kind}:{backend_for(kind)}" for kind in (CPU.type, device.type))


def choose_device(wanted: str, ranks: Ranks, env: Env) -> tuple[torch.device, str | None]:
    """This rank's device, and why it is the CPU if the host has better."""
    if wanted not in DEVICE_CHOICES:
        raise unknown("device", wanted, DEVICE_CHOICES)
    if wanted == CPU.type:
        return CPU, None
    host = host_name()
    # Without the check, a CUDA wheel reports "cuda" on a machine that has no GPU.
    usable = torch.accelerator.current_accelerator(check_available=True)
    allocated = allocated_gpus(env)
    if usable is None and allocated and (built_for := torch.accelerator.current_accelerator()):
        raise Failure(
            f"{host} was given {allocated} GPUs, but torch's {built_for.type} build can use none. "
            "Check the driver with `seatrial doctor`, or pass --device cpu.",
            kind=Kind.DEVICE,
            hosts=[host],
        )
    if wanted != "auto" and (usable is None or usable.type != wanted or backend_for(wanted) is None):
        raise UsageError(
            f"--device {wanted}: torch {torch.__version__} cannot train on such a device on {host}", hosts=[host]
        )
    if usable is None:
        count = allocated if allocated is not None else usable_gpu_files(env)
        why = "can use none" if torch.accelerator.current_accelerator() else "is a CPU build"
        return CPU, f"{host} has {count} GPUs, but its torch {why}" if count else None
    if backend_for(usable.type) is None:
        return CPU, f"the {usable.type} device has no distributed backend"
    count = torch.accelerator.device_count()
    index = device_index(ranks.local_rank, count)
    if index is None:
        message = f"{host} runs {ranks.local_size} ranks, but torch sees only {count} {usable.type} devices there"
        raise Failure(message, kind=Kind.DEVICE, hosts=[host])
    return torch.device(usable.type, index), None


def device_name(device: torch.device) -> str:
    if device.type != CPU.type:
        return str(torch.get_device_module(device).get_device_name(device))
    return cpu_fact("model name") or platform.processor() or platform.machine()


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 can be fifty times slower than fp32."""
    if device.type == CPU.type:
        return bool({"avx512_bf16", "amx_bf16", "bf16"} & set((cpu_fact("flags") or cpu_fact("Features")).split()))
    return bool(torch.get_device_module(device).is_bf16_supported(including_emulation=False))


def identity_of(device: torch.device) -> str:
    """Equal for two processes only if they share the device, whatever index each knows it by."""
    if device.type == CPU.type:
        return ""
    properties = torch.get_device_module(device).get_device_properties(device)
    return " ".join(filter(None, (str(getattr(properties, "uuid", "")), pci_address(device))))


def pci_address(device: torch.device) -> str | None:
    properties = None if device.type == CPU.type else torch.get_device_module(device).get_device_properties(device)
    domain, bus, slot = (getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device"))
    return None if bus is None else f"{domain:04x}:{bus:02x}:{slot:02x}.0"


def make_current(device: torch.device) -> None:
    """For this thread."""
    if device.type != CPU.type:
        torch.accelerator.set_device_index(device.index)


def activate(device: torch.device) -> None:
    """Make `device` the current one, and prove that it computes."""
    if device.type == CPU.type:
        return
    try:
        make_current(device)
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        host, cause = host_name(), str(error).partition("\n")[0]
        raise Failure(f"{device} on {host} does not compute: {cause}", kind=Kind.DEVICE, hosts=[host]) from None


def memory_for_rank(device: torch.device, ranks_on_host: int) -> float:
    if device.type == CPU.type:
        return memory_limit() / ranks_on_host
    return float(torch.get_device_module(device).get_device_properties(device).total_memory)


def synchronize(device: torch.device) -> None:
    if device.type != CPU.type:
        torch.accelerator.synchronize(device)


class Mark:
    """A point in the work that has been queued on a device. The host runs ahead of that, so its clock would mislead."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = None
        if device.type != CPU.type:
            module = torch.get_device_module(device)
            self._event = module.Event(enable_timing=True)
            self._event.record(module.current_stream(device))

    def wait(self) -> None:
        """Until the device has come this far. What was queued later goes on meanwhile."""
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        """Once the device has come this far."""
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._time - earlier._time


def cpu_fact(name: str) -> str:
    path = Path("/proc/cpuinfo")
    for line in path.read_text().splitlines() if path.exists() else ():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""
