# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The hosts meet on the rendezvous port over plain TCP. That tests the port, and compares clocks."""

import contextlib
import json
import socket
import time
from collections.abc import Callable
from typing import Any

from seatrial.cluster import network

Report = dict[str, Any]
_MAX_LINE = 1 << 20


def serve(port: int, peers: int, seconds: float, marker: str) -> list[Report]:
    """On the first host: the reports of those who came in time."""
    reports: list[Report] = []
    deadline = time.monotonic() + seconds
    with socket.create_server(("", port), backlog=4096) as server:
        while len(reports) < peers and (left := deadline - time.monotonic()) > 0:
            server.settimeout(left)
            with contextlib.suppress(OSError, ValueError):
                connection = server.accept()[0]
                connection.settimeout(5)
                with connection, connection.makefile("rw") as stream:
                    _send(stream, {"marker": marker})
                    stream.readline(_MAX_LINE)
                    _send(stream, {"time": time.time()})
                    reports.append(dict(json.loads(stream.readline(_MAX_LINE))))
    return reports


def visit(master: str, port: int, seconds: float, make_report: Callable[[str], Report]) -> Report:
    """On every other host. `make_report` gets the first host's marker file."""
    try:
        with network.connect(master, port, seconds) as connection, connection.makefile("rw") as stream:
            connection.settimeout(seconds)
            marker = json.loads(stream.readline(_MAX_LINE))["marker"]
            # Timed only now, since the wait for a turn is no part of the round trip.
            asked = time.time()
            _send(stream, {})
            theirs = json.loads(stream.readline(_MAX_LINE))["time"]
            report = make_report(marker) | {"clock_offset": (asked + time.time()) / 2 - theirs}
            _send(stream, report)
            return report
    except (OSError, ValueError, KeyError) as error:
        return make_report("") | {"port_error": getattr(error, "strerror", None) or str(error)}


def look_up(hosts: list[str]) -> Report:
    return {"addresses": {host: network.resolve(host) for host in hosts}}


def _send(stream: Any, message: Report) -> None:
    stream.write(json.dumps(message) + "\n")
    stream.flush()
