# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Work on a step's numbers, put off until the device has them. Waiting for them at once would leave it idle."""

import collections
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from seatrial.distributed.device import CPU, Mark


@dataclass(frozen=True)
class _Entry:
    step: int
    mark: Mark
    action: Callable[[], None]


class Backlog:
    """Actions run in order, and may be collectives. On a CPU there is nothing to wait for, and they run at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: collections.deque[_Entry] = collections.deque()

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, which only an action that is added afterwards may read."""
        if hasattr(tensor, "full_tensor"):  # A DTensor, such as the norm that torch's own clipping returns.
            tensor = tensor.full_tensor()
        return tensor.to(CPU, non_blocking=tensor.device == self._device, copy=True)

    def add(self, step: int, action: Callable[[], None]) -> None:
        if self._device == CPU:
            action()
        else:
            self._entries.append(_Entry(step, Mark(self._device), action))

    def follow(self, action: Callable[[], None]) -> None:
        """An action that reads nothing new from the device, and only comes after the others."""
        if self._entries:
            self._entries.append(replace(self._entries[-1], action=action))
        else:
            action()

    def settle(self, before: int | None = None) -> None:
        """Run the actions of the steps `before` that one, or all. It waits for the device once."""
        due = []
        while self._entries and (before is None or self._entries[0].step < before):
            due.append(self._entries.popleft())
        if due:
            due[-1].mark.wait()
        for entry in due:
            entry.action()
