# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The TCP link between a launcher and what it starts: keepers, agents and the survey. A message is a line of JSON."""

import collections
import contextlib
import hmac
import os
import select
import selectors
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from seatrial import protocol
from seatrial.cluster import network
from seatrial.cluster.open_files import allow_files_for
from seatrial.cluster.ranks import LOOPBACK

Incoming = TypeVar("Incoming")
NO_SECRET = "-"
"""The token among launchers that a platform has started, since they share no secret."""
_MAX_MESSAGE_BYTES = 256 << 20
_KEEP_ALIVE_SECONDS = 10
_SEGMENT_BYTES = 1000  # So that the launcher is still heard through a path that loses full-sized packets.


class Link(Generic[Incoming]):
    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.settimeout(30)
        self.socket = connection
        self.heard = time.monotonic()
        self._incoming = incoming
        self._pending = bytearray()
        self._unread: collections.deque[Incoming] = collections.deque()

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def has_unread(self) -> bool:
        """Whether more came with the message that was last awaited."""
        return bool(self._unread)

    def break_when_unreachable_for(self, seconds: float) -> None:
        """A host that dies closes nothing. Its kernel answers for a process that is only busy, or stopped."""
        if sys.platform == "linux":
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                self.socket.setsockopt(socket.IPPROTO_TCP, option, _KEEP_ALIVE_SECONDS)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * seconds))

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
        self.heard = time.monotonic()
        return messages if data and len(self._pending) < _MAX_MESSAGE_BYTES else None

    def await_message(self, seconds: float | None = None) -> Incoming | None:
        """The next message; or None, if the other end is gone or stays silent for that long."""
        while not self._unread:
            if not select.select([self], [], [], seconds)[0] or (messages := self.receive()) is None:
                return None
            self._unread += messages
        return self._unread.popleft()


class Listener(Generic[Incoming]):
    """The launcher's end of many links. It admits one whose first message is a `Hello` with the token."""

    def __init__(self, incoming: Any, expected: int, *, is_local: bool, port: int = 0, token: str = "") -> None:
        allow_files_for(expected)
        self._server = socket.create_server((LOOPBACK if is_local else "", port), backlog=4096)
        self._server.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SEGMENT_BYTES)
        self._server.setblocking(False)
        self.port: int = self._server.getsockname()[1]
        self.token = token or os.urandom(16).hex()
        self._incoming = incoming
        self._admitted: set[Link[Incoming]] = set()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)

    def poll(self, seconds: float) -> Iterator[tuple[Link[Incoming], Incoming | None]]:
        """What comes in within that time. None stands for the end of a link."""
        for key, _ in self._selector.select(seconds):
            if key.data is None:
                self._accept_all()
            elif key.data.fileno() >= 0:
                yield from self._hear(key.data)

    def silent_links(self, seconds: float) -> set[Link[Incoming]]:
        unread = {key.data for key, _ in self._selector.select(0)}  # It may be we who were slow.
        return {link for link in self._admitted - unread if time.monotonic() - link.heard > seconds}

    def drop(self, link: Link[Incoming]) -> None:
        self._admitted.discard(link)
        if link.fileno() >= 0:
            self._selector.unregister(link)
            link.socket.close()

    def close(self) -> None:
        for key in list((self._selector.get_map() or {}).values()):
            (key.data.socket if key.data else self._server).close()
        self._selector.close()

    def _accept_all(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            while True:
                link: Link[Incoming] = Link(self._server.accept()[0], self._incoming)
                self._selector.register(link, selectors.EVENT_READ, link)

    def _hear(self, link: Link[Incoming]) -> Iterator[tuple[Link[Incoming], Incoming | None]]:
        messages, is_admitted = link.receive(), link in self._admitted
        if messages is None or (messages and not is_admitted and not self._has_token(messages[0])):
            self.drop(link)
            if is_admitted:
                yield link, None
        elif messages:
            self._admitted.add(link)
            yield from ((link, message) for message in messages if link in self._admitted)

    def _has_token(self, first: object) -> bool:
        return isinstance(first, protocol.Hello) and hmac.compare_digest(first.token.encode(), self.token.encode())


def connect(addresses: Sequence[str], port: int, seconds: float, incoming: Any) -> Link[Any]:
    """To a `Listener`, by the first address that works. Raises the last error."""
    for address in addresses[:-1]:
        with contextlib.suppress(OSError):
            return Link(network.connect(address, port, seconds / len(addresses)), incoming)
    return Link(network.connect(addresses[-1], port, seconds / len(addresses)), incoming)
