# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The peak that MFU is a share of."""

import math
import time

import torch

from seatrial.distributed import device as devices
from seatrial.models.matmul import product
from seatrial.spec.hardware import published_peak_flops


def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """FLOP/s of one rank, and where the figure comes from."""
    name, precision = devices.device_name(device), str(dtype).removeprefix("torch.")
    flops = published_peak_flops(name, precision) if device != devices.CPU else None
    source = "published" if flops else "measured matmul"
    flops = flops or _measure(device, dtype)
    return flops, f"{source} peak of {flops / 1e12:.3g} TFLOP/s a rank ({name}, {precision})"


def _measure(device: torch.device, dtype: torch.dtype) -> float:
    size = 512 if device == devices.CPU else min(8192, math.isqrt(int(devices.memory_for_rank(device, 1)) // 256))
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    best, deadline = float("inf"), time.perf_counter() + 0.5
    for _ in range(12):
        devices.synchronize(device)
        began = time.perf_counter()
        product(matrix, matrix.T)
        devices.synchronize(device)
        best = min(best, time.perf_counter() - began)
        if time.perf_counter() > deadline:
            break
    return 2 * size**3 / best
