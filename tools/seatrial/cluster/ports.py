# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What sysfs says of a host's network ports and PCIe slots. All of it can be read without root."""

import contextlib
import re
from pathlib import Path

import msgspec

SYS = Path("/sys")
# Only counters that point at this port. Those of drops and timeouts also grow on a healthy one that is busy.
_ETHERNET_ERRORS = ("statistics/rx_errors", "statistics/tx_errors", "statistics/rx_crc_errors", "carrier_changes")
_RDMA_ERRORS = tuple(
    f"counters/{name}" for name in ("symbol_error", "link_downed", "link_error_recovery", "port_rcv_errors")
)


class Nic(msgspec.Struct, frozen=True):
    name: str
    model: str
    line_rate: float | None
    """GB/s, as it declares."""
    is_rdma: bool = False
    identity: str = ""
    firmware: str = ""
    errors: dict[str, int] = {}


def ethernet_nic(name: str, sys: Path = SYS) -> Nic:
    home = sys / "class/net" / name
    megabits = read(home / "speed")
    rate = int(megabits) / 8000 or None if megabits.isdecimal() else None
    return Nic(name, _model(home), rate, identity=read(home / "address"), errors=_counts(home, _ETHERNET_ERRORS))


def rdma_nics(sys: Path = SYS) -> list[Nic]:
    """The ports that are up."""
    nics = []
    for port in sorted(sys.glob("class/infiniband/*/ports/*")):
        home, gigabits = port.parents[1], _leading_number(read(port / "rate"))
        if read(port / "state").endswith(": ACTIVE"):
            identity, firmware, errors = read(home / "node_guid"), read(home / "fw_ver"), _counts(port, _RDMA_ERRORS)
            nics.append(
                Nic(f"{home.name}:{port.name}", _model(home), gigabits / 8 or None, True, identity, firmware, errors)
            )
    return nics


def pcie_rate(address: str, sys: Path = SYS) -> float | None:
    """GB/s that the narrowest link between a device and the CPU is built for."""
    device = (sys / "bus/pci/devices" / address).resolve()
    rates = (
        _leading_number(read(each / "max_link_speed")) * _leading_number(read(each / "max_link_width")) / 8
        for each in (device, *device.parents)
    )
    return min(filter(None, rates), default=None)


def read(path: Path) -> str:
    """Empty where it is absent or refused: sysfs has files that some drivers do not answer."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _model(home: Path) -> str:
    return ":".join(filter(None, (read(home / "device" / part).removeprefix("0x") for part in ("vendor", "device"))))


def _counts(home: Path, files: tuple[str, ...]) -> dict[str, int]:
    return {Path(file).name: int(text) for file in files if (text := read(home / file)).isdecimal()}


def _leading_number(text: str) -> float:
    found = re.match(r"\d+(\.\d+)?", text)
    return float(found[0]) if found else 0.0
