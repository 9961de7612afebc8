# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What torch says of itself and of the host's devices. The doctor runs this as a program, with any torch."""

import gc
import importlib
import json
import os
from collections.abc import Iterator
from typing import Any

from seatrial.acceptance.hosts.devices import AskTorch
from seatrial.base.secrets import redact


def measure(_bench: object, request: AskTorch) -> dict[str, Any]:
    """Each rank has tried its own device. In the compute mode EXCLUSIVE_PROCESS, no other process may."""
    return {name: value for facts in _findings(tries_devices=False) for name, value in facts.items()}


def _findings(*, tries_devices: bool) -> Iterator[dict[str, Any]]:
    """One step at a time, since the next may hang or crash."""
    import torch

    yield {"torch": str(torch.__version__)}
    built = torch.accelerator.current_accelerator()
    kind = (torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")).type
    backend = torch.distributed.Backend.default_device_backend_map.get(kind)
    if backend is None or (backend, kind) == ("gloo", "mps"):
        kind, backend = "cpu", torch.distributed.get_default_backend_for_device("cpu")
    devices = [f"{kind}:{index}" for index in range(0 if kind == "cpu" else torch.accelerator.device_count())]
    for device in devices if tries_devices else ():
        if torch.ones(8, device=device).sum() != 8:
            raise RuntimeError(f"{device} cannot add")
    yield {
        "built_for": built and built.type,
        "cuda": torch.version.cuda,
        "kind": kind,
        "devices": [torch.get_device_module(kind).get_device_name(device) for device in devices],
        "backend": backend,
        "has_backend": torch.distributed.is_backend_available(backend),
    }
    try:
        torchvision = importlib.import_module("torchvision")

        yield {"torchvision": torchvision.__version__}
    except Exception as error:  # One that was built for another torch raises many kinds.
        yield {"torchvision_error": None if getattr(error, "name", "") == "torchvision" else redact(str(error))}


if __name__ == "__main__":
    gc.disable()
    for found in _findings(tries_devices=True):
        print(json.dumps(found), flush=True)
    os._exit(0)
