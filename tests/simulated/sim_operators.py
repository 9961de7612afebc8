# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Tensors on `sim:N` whose memory is the host's. Each operator runs on CPU aliases of it, under CUDA's rules."""

import functools
import threading

import torch
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
_MAY_MIX_DEVICES = {"index", "index_put_", "_index_put_impl_", "_foreach_copy_"}
_FACTORS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2)}
_thread = threading.local()
_libraries = []  # Kernels last only as long as these do.


def set_device(device):
    _thread.index = device if isinstance(device, int) else torch.device(device).index


def current_device():
    return getattr(_thread, "index", 0)


def is_simulated(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not is_simulated(value):
        return value
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    return alias.set_(value.untyped_storage().host, value.storage_offset(), value.shape, value.stride())


def on_device(host, device, tensor=None):
    """A tensor, new or given, on the memory of `host`."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.host = memory
    if tensor is None:
        tensor = _blank(host.dtype, device)
    aten.set_.source_Storage_storage_offset._op_dk(
        torch.DispatchKey.CPU, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )
    return tensor


class _Placed(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


def _blank(dtype, device):
    """torch's helper makes tensors only on device 0. A wrapper may be on any, and its plain alias stays there."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        return aten.alias.default(torch.Tensor._make_wrapper_subclass(_Placed, (0,), dtype=dtype, device=device))


def run_on_host(operator, *args, **kwargs):
    name = operator._schema.name.partition("::")[2]
    if name in _VIEWS:
        return operator._op_dk(torch.DispatchKey.CPU, *args, **kwargs)
    device = _device_of(name, tree_leaves((args, kwargs)), kwargs.get("device"))
    aliased = {}

    def down(value):
        host = on_host(value)
        if is_simulated(value):
            aliased[id(host)] = host, value
        return host

    def up(value):
        if not isinstance(value, torch.Tensor):
            return value
        return aliased[id(value)][1] if id(value) in aliased else on_device(value, device)

    args, kwargs = tree_map(down, (args, kwargs))
    args = [_wrapped(value, declared) for value, declared in zip(args, operator._schema.arguments, strict=False)]
    for position in _FACTORS.get(name, ()) if torch.get_float32_matmul_precision() != "highest" else ():
        args[position] = _as_tf32(args[position])
    result = operator(*args, **kwargs)
    for host, tensor in aliased.values():
        if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):  # The operator has resized an output.
            on_device(host, device, tensor)
    return tree_map(up, result)


def _device_of(name, values, stated):
    devices = {each.device for each in values if is_simulated(each) or (torch.is_tensor(each) and each.dim())}
    if len(devices) > 1 and name not in _MAY_MIX_DEVICES:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {sorted(map(str, devices))}")
    chosen = stated or next(each for each in devices if each.type == "sim")
    return torch.device("sim", current_device() if chosen.index is None else chosen.index)


def _wrapped(value, declared):
    """A number in a tensor's place arrives as a Python number."""
    if isinstance(value, int | float) and str(declared.type) == "Tensor":
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return value


def _as_tf32(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _copy(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target


def _to_copy(tensor, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    target = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    return target if target.is_meta else _copy(tensor, target, non_blocking)


def install():
    everything, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(run_on_host, "PrivateUse1")
    # CUDA has a kernel of its own, where torch's general one would read the offsets on the host.
    kernels.impl("_grouped_mm", functools.partial(run_on_host, aten._grouped_mm.default), "PrivateUse1")
    for name, kernel in {"_copy_from": _copy, "_to_copy": _to_copy, "record_stream": lambda *_: None}.items():
        kernels.impl(name, kernel, "PrivateUse1")
    _libraries.extend((everything, kernels))
