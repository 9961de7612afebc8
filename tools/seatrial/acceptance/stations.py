# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What stands at each seat, as its own rank sees it."""

from typing import Any

import msgspec

from seatrial.acceptance.orders import Order
from seatrial.cluster.ports import Nic


class Station(msgspec.Struct, frozen=True):
    device: str
    """Its type."""
    name: str
    threads: int = 1
    instructions: str = ""
    native_bf16: bool = True
    identity: str = ""
    pcie_rate: float | None = None
    nics: list[Nic] = []
    """The host's, on the network that training uses."""
    switch: str | None = None
    versions: dict[str, Any] = {}
    topology: dict[str, Any] = {}
    memory: int = 0
    """Bytes, of the device."""
    idle_accelerators: str | None = None

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def kind(self) -> str:
        """Only devices of one kind have the same speed, and round alike."""
        return f"{self.name} ({self.instructions}, {self.threads} threads)" if self.on_cpu else self.name

    @property
    def network_kind(self) -> str:
        """Not the declared rate: a port that has come up at half of it is a fault, and no other hardware."""
        models = ", ".join(sorted({nic.model for nic in self.nics} - {""})) or "of no known model"
        return models if self.on_cpu else f"{models} beside {self.name}"

    @property
    def line_rate(self) -> float | None:
        return sum(nic.line_rate or 0 for nic in self.nics) or None


class Describe(Order[Station], frozen=True):
    probe = "station"
    answer = Station
    address: str


class AskTorch(Order[dict[str, Any]], frozen=True):
    probe = "stack"
    answer = dict[str, Any]
