# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A simulated accelerator with real values. It proves placement and logic: it has no streams, kernels or speed.

SIM_DEVICES is their number, and SIM_MEMORY the bytes that each declares. Products round as TF32 does wherever
torch's own setting allows that.
"""

import contextlib
import os
import time
import types

import sim_collectives
import sim_operators
import torch
import torch.utils._device
from sim_operators import current_device, set_device
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "Simulated accelerator"


def _nothing_is_queued(*_):
    pass


class Stream:
    def __init__(self, *_, **__):
        pass

    wait_stream = wait_event = __init__
    synchronize = _nothing_is_queued

    def record_event(self, *_):
        return Event()


class Event:
    def __init__(self, *_, **__):
        self._time = time.perf_counter()

    record = __init__
    synchronize = _nothing_is_queued

    def wait(self, *_):
        pass

    def query(self):
        return True

    def elapsed_time(self, later):
        return 1000 * (later._time - self._time)


def _properties(device):
    index = device if isinstance(device, int) else torch.device(device).index
    memory = int(os.environ.get("SIM_MEMORY") or 64 << 20)
    return types.SimpleNamespace(name=NAME, uuid=f"sim-{index}", total_memory=memory)


def _module():
    """What `torch.cuda` is to CUDA. Like some XPUs, it has no `mem_get_info`."""
    module, stream = types.ModuleType("torch.sim"), Stream()
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: int(os.environ["SIM_DEVICES"]),
        current_device=current_device,
        set_device=set_device,
        device=lambda _: contextlib.nullcontext(),
        synchronize=_nothing_is_queued,
        Stream=Stream,
        Event=Event,
        current_stream=lambda *_: stream,
        stream=lambda _: contextlib.nullcontext(),
        manual_seed_all=lambda _: None,
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda *_: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        is_bf16_supported=lambda **_: True,
        get_device_name=lambda *_: NAME,
        get_device_properties=_properties,
    )
    return module


def _replace_what_needs_native_hooks(module):
    torch.utils._device._device_constructors()  # It caches `torch.empty`, and must know the real one.
    resize, generator = torch.UntypedStorage.resize_, torch.Generator
    torch.UntypedStorage.resize_ = lambda self, size: self if self.device.type == "sim" else resize(self, size)
    torch.empty, torch.empty_like = map(_without_pinning, (torch.empty, torch.empty_like))
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = lambda self: self, lambda self: self.is_cpu
    torch.Generator = type("Generator", (generator,), {"__new__": lambda cls, device=None: generator()})
    vars(torch.accelerator).update(
        set_device_index=set_device,
        current_device_index=current_device,
        synchronize=_nothing_is_queued,
        current_stream=module.current_stream,
        max_memory_allocated=lambda *_: 0,
        empty_cache=lambda: None,
    )


def _without_pinning(make):
    def unpinned(*args, pin_memory=False, **options):
        return make(*args, **options)

    return unpinned


def install():
    _setup_privateuseone_for_python_backend("sim", module := _module())
    sim_operators.install()
    sim_collectives.install()
    _replace_what_needs_native_hooks(module)
    torch.autograd.set_multithreading_enabled(False)
