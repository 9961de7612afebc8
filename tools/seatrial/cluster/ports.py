# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What sysfs says of a host's network ports and PCIe slots. All of it can be read without root."""

import contextlib
import re
from pathlib import Path

import msgspec

SYS = Path("/sys")
_UP = "ACTIVE"
# Errors point at this port. Losses also grow a little on a healthy one that is busy.
_ETHERNET_ERRORS = ("statistics/rx_errors", "statistics/tx_errors", "statistics/rx_crc_errors", "carrier_changes")
_RDMA_ERRORS = tuple(
    f"counters/{name}" for name in ("symbol_error", "link_downed", "link_error_recovery", "port_rcv_errors")
)
_RDMA_LOSSES = ("counters/port_xmit_discards", "hw_counters/rx_drops", "hw_counters/retrans_timeout_events")
_SLINGSHOT_LOSSES = ("telemetry/hni_pcs_uncorrected_cw",)


class Nic(msgspec.Struct, frozen=True):
    name: str
    model: str
    line_rate: float | None
    """GB/s, as it declares."""
    is_rdma: bool = False
    identity: str = ""
    firmware: str = ""
    errors: dict[str, int] = {}
    losses: dict[str, int] = {}
    fabric: str = "Ethernet"
    state: str = _UP

    @property
    def is_up(self) -> bool:
        return self.state == _UP


def ethernet_nic(name: str, sys: Path = SYS) -> Nic:
    home = sys / "class/net" / name
    megabits = read(home / "speed")
    rate = int(megabits) / 8000 or None if megabits.isdecimal() else None
    return Nic(name, _model(home), rate, identity=read(home / "address"), errors=_counts(home, _ETHERNET_ERRORS))


def fast_ports(sys: Path | None = None) -> list[Nic]:
    """InfiniBand, RoCE, EFA and Slingshot, whether up or down."""
    sys = sys or SYS
    verbs, slingshot = (sorted(sys.glob(f"class/{pattern}")) for pattern in ("infiniband/*/ports/*", "cxi/cxi[0-9]*"))
    return [*map(_verbs_port, verbs), *map(_slingshot_port, slingshot)]


def rdma_nics(sys: Path | None = None) -> list[Nic]:
    return [nic for nic in fast_ports(sys) if nic.is_up]


def pcie_rate(address: str, sys: Path = SYS) -> float | None:
    """GB/s of the narrowest link between a device and the CPU. Its speed drops at rest, and its width does not."""
    device = (sys / "bus/pci/devices" / address).resolve()
    rates = (
        _leading_number(read(each / "max_link_speed"))
        * _leading_number(read(each / "current_link_width") or read(each / "max_link_width"))
        / 8
        for each in (device, *device.parents)
    )
    return min(filter(None, rates), default=None)


def _verbs_port(port: Path) -> Nic:
    home = port.parents[1]
    is_efa = (home / "device/driver").resolve().name == "efa"
    return Nic(
        f"{home.name}:{port.name}",
        _model(home),
        _leading_number(read(port / "rate")) / 8 or None,
        is_rdma=True,
        identity=read(home / "node_guid"),
        firmware=read(home / "fw_ver"),
        errors=_counts(port, _RDMA_ERRORS),
        losses=_counts(port, _RDMA_LOSSES),
        fabric="EFA" if is_efa else "RoCE" if read(port / "link_layer") == "Ethernet" else "InfiniBand",
        state=read(port / "state").rpartition(" ")[2],
    )


def _slingshot_port(home: Path) -> Nic:
    device = home / "device"
    return Nic(
        home.name,
        _model(home),
        _leading_number(read(device / "properties/speed")) / 8000 or None,
        is_rdma=True,
        identity=read(device / "fru/serial_number"),
        firmware=read(device / "uc/version"),
        losses=_counts(device, _SLINGSHOT_LOSSES),
        fabric="Slingshot",
        state=_UP if read(device / "properties/link") == "1" else "DOWN",
    )


def read(path: Path) -> str:
    """Empty where it is absent or refused: sysfs has files that some drivers do not answer."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _model(home: Path) -> str:
    return ":".join(filter(None, (read(home / "device" / part).removeprefix("0x") for part in ("vendor", "device"))))


def _counts(home: Path, files: tuple[str, ...]) -> dict[str, int]:
    texts = {Path(file).name: read(home / file).partition("@")[0] for file in files}  # Slingshot adds the time.
    return {name: int(text) for name, text in texts.items() if text.isdecimal()}


def _leading_number(text: str) -> float:
    found = re.match(r"\d+(\.\d+)?", text)
    return float(found[0]) if found else 0.0
