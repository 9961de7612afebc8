# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Typed records over a socket, a line of JSON each."""

import contextlib
import socket
from typing import Any, Generic, TypeVar

import msgspec

from seatrial import protocol
from seatrial.cluster import network

Incoming = TypeVar("Incoming")
_MAX_MESSAGE_BYTES = 256 << 20


class Link(Generic[Incoming]):
    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.settimeout(30)
        self.socket = connection
        self._incoming = incoming
        self._pending = bytearray()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: msgspec.Struct) -> None:
        # A broken link shows on the next receive.
        with contextlib.suppress(OSError):
            self.socket.sendall(protocol.encode(message))

    def receive(self) -> list[Incoming] | None:
        """The messages that have come in whole. None once the other end is gone, or talks nonsense."""
        try:
            data = self.socket.recv(1 << 20)
            self._pending += data
            *lines, self._pending = self._pending.split(b"\n")
            messages = [protocol.decode(line, self._incoming) for line in lines]
        except (OSError, ValueError, msgspec.DecodeError):
            return None
        return messages if data and len(self._pending) < _MAX_MESSAGE_BYTES else None


def own_addresses(hostname: str, peer: str) -> list[str]:
    """By which `peer` may reach this host. Its name may mean nothing there, or loopback."""
    theirs = network.resolve(peer)
    address = network.source_address(theirs) if theirs and not network.is_loopback(theirs) else None
    return [*([address] if address else []), hostname]
