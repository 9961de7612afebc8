# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What shows a sick part while ranks train in lockstep: each device's own speed, and its host's fast ports."""

import math
import time

import torch

from seatrial.cluster import ports
from seatrial.distributed import device as devices
from seatrial.distributed.runtime import World

_NAMES = ("rank_probe_seconds", "ports_up", "port_errors", "port_losses")
_SECONDS_BETWEEN_READINGS = 10.0
_PRODUCTS = 8


class Vitals:
    def __init__(self, world: World) -> None:
        self._world = world
        self._reading: list[float] = []
        self._read_at = -math.inf
        self.by_rank: dict[str, list[float]] = {}
        """On rank 0: of all ranks, by name. NaN where a rank has nothing to say."""

    def read(self) -> list[float]:
        """This rank's latest, for `note_all_ranks`. A new reading waits for the device."""
        if time.monotonic() - self._read_at > _SECONDS_BETWEEN_READINGS:
            self._reading, self._read_at = [self._probe(), *self._ports()], time.monotonic()
        return self._reading

    def note_all_ranks(self, readings: list[list[float]]) -> None:
        self.by_rank = dict(zip(_NAMES, map(list, zip(*readings, strict=True)), strict=True))

    def _probe(self) -> float:
        """The same products on every rank, with no collective, so that nobody waits for anybody."""
        device = self._world.device
        side = 384 if device == devices.CPU else min(4096, math.isqrt(int(devices.memory_for_rank(device, 1)) // 256))
        dtype = torch.bfloat16 if device != devices.CPU and devices.has_native_bf16(device) else torch.float32
        matrix = torch.arange(side * side, device=device, dtype=torch.float32).sin_().view(side, side).to(dtype)
        product = torch.mm(matrix, matrix)  # The first pays for warming up.
        devices.synchronize(device)
        began = time.perf_counter()
        for _ in range(_PRODUCTS):
            torch.mm(matrix, matrix, out=product)
        devices.synchronize(device)
        return time.perf_counter() - began

    def _ports(self) -> list[float]:
        if self._world.local_rank or not (nics := ports.fast_ports()):
            return [math.nan] * 3
        errors, losses = (sum(sum(getattr(nic, kind).values()) for nic in nics) for kind in ("errors", "losses"))
        return [sum(nic.is_up for nic in nics), errors, losses]
