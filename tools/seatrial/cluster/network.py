# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Addresses, interfaces and ports of this host."""

import ipaddress
import socket
import time
from collections.abc import Sequence

from seatrial.base.console import some


def resolve(host: str) -> str | None:
    """The address of `host`, IPv4 for preference."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def await_name(host: str, seconds: float) -> None:
    """A pod's name enters DNS only some time after that pod has started, and reaches each cache later still."""
    deadline = time.monotonic() + seconds
    while not resolve(host) and time.monotonic() < deadline:
        time.sleep(0.5)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def source_address(target: str) -> str | None:
    """Our address on the route to the address `target`. No packet is sent."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in target else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((target, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return None


def interface_of(address: str | None) -> str | None:
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None


def interface_mistake(variable: str, value: str, interfaces: Sequence[str]) -> str | None:
    """NCCL takes prefixes, or with `=` whole names, or with `^` those to avoid. gloo takes only whole names."""
    names, is_nccls = value.lstrip("^=").split(","), variable.startswith("NCCL")
    if not value or (is_nccls and value.startswith("^")):
        return None
    if is_nccls:
        fits = any(each in names if value.startswith("=") else each.startswith(tuple(names)) for each in interfaces)
    else:
        fits = set(value.split(",")) <= set(interfaces)
    spelling = "" if is_nccls else "gloo takes only whole names, with no ^ or =. "
    advice = f"{spelling}Unset it, or choose from: {some(interfaces)}."
    return None if fits else f"{variable}={value} names no interface. {advice}"


def reserve_port() -> socket.socket:
    """A socket that keeps a free port from other jobs, while a server of ours may still bind it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder


def listen(host: str, port: int) -> socket.socket:
    """At that one address, and not on every interface."""
    address = resolve(host) or host
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=4096)


def loopback_settings() -> dict[str, str]:
    """For a job on one machine. Otherwise gloo and NCCL listen on an interface that others can reach."""
    name = interface_of("127.0.0.1")
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), name) if name else {}


def connect(host: str, port: int, seconds: float) -> socket.socket:
    """Connect, trying again while the name or the server is not up yet. Raises the last error."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while True:
        try:
            return socket.create_connection((host, port), timeout=min(5.0, seconds))
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(pause)
            pause = min(1.1 * pause, 1.0)  # Thousands of ranks may be asking one name server, and one host.
