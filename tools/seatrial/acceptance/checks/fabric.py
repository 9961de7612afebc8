# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The fabric as a whole. A cluster that is slow everywhere has no outlier, so only a floor shows it."""

import re
import statistics
from dataclasses import replace

import msgspec

from seatrial.acceptance import paths
from seatrial.acceptance.checks.collectives import Collectives, bus_bandwidth, sizes
from seatrial.acceptance.orders import Order, Seat
from seatrial.acceptance.speeds import against_floors
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.base.console import some
from seatrial.results.findings import Component, Finding, judged
from seatrial.results.result import FAIL, SKIP, WARN, Check

_SHARE_OF_A_PAIRS_FLOOR = 0.4  # A ring waits for its slowest step, and for the sums.
_LOOKS = 3
_FOR_VERBS = "Install libibverbs and its provider, give the container /dev/infiniband, and check NCCL_IB_*."
_TO_GET_OFF_SOCKETS = {
    "EFA": "Install aws-ofi-nccl, put it on LD_LIBRARY_PATH, and give the container the EFA devices.",
    "Slingshot": "Load the site's aws-ofi-nccl or RCCL network plugin.",
    "InfiniBand": _FOR_VERBS,
    "RoCE": _FOR_VERBS,
}


class Transport(msgspec.Struct, frozen=True):
    name: str | None
    fast_network: str | None
    """What its host has."""


class AskTransport(Order[Transport], frozen=True):
    probe = "fabric"
    answer = Transport


def run(trial: Trial) -> list[Check]:
    if len(trial.seats) == 1:
        return [Check("fabric", SKIP, "one rank uses no network")]
    floor, busbw = trial.floor("busbw") or _floor_of_line_rate(trial), 0.0
    for _ in range(_LOOKS):  # It is slow only if it stays slow.
        (outcome,) = trial.together(Collectives(["all_reduce"], sizes(trial)[-1:]))
        busbw = statistics.median(bus_bandwidth([answer[0] for answer in outcome.answers]))
        if busbw >= (floor or 0):
            break
    good = f"all-reduce bus bandwidth is {busbw:.3g} GB/s"
    speed = against_floors("fabric speed", good, {"busbw GB/s": busbw}, {"busbw GB/s": floor})
    if speed.status == FAIL and not trial.contract.busbw:
        speed = replace(speed, status=trial.slowness)
    if trial.on_cpu:
        return [Check.not_applicable("fabric", "only NCCL names its transport, and CPUs use gloo"), speed]
    (asked,) = trial.together(AskTransport())
    return [judge_transport(dict(zip(asked.seats, asked.answers, strict=True))), speed]


def _floor_of_line_rate(trial: Trial) -> float | None:
    stations = [trial.stations[Seat(host)] for host in trial.hosts]
    if len(stations) < 2 or not all(station.line_rate for station in stations):
        return None
    return _SHARE_OF_A_PAIRS_FLOOR * min(paths.floor_of(station, station.line_rate or 0) for station in stations)


def judge_transport(found: dict[Seat, Transport]) -> Check:
    everyone = {seat.host for seat in found}
    if len(everyone) == 1:
        return Check.not_applicable("fabric", "the ranks of one host use no network")
    names = sorted({each.name for each in found.values() if each.name})
    if not names:
        return Check("fabric", SKIP, "only NCCL names its transport, and no rank's log does")
    on_sockets = [seat for seat, each in found.items() if re.search(r"socket|tcp", each.name or "", re.IGNORECASE)]
    unused = next(filter(None, (found[seat].fast_network for seat in on_sockets)), None)
    hosts = list(dict.fromkeys(seat.host for seat in on_sockets))
    expected = unused or "the network that the other ranks use"
    action = _TO_GET_OFF_SOCKETS.get(unused or "", "Compare its NCCL plugin and its settings with theirs.")
    findings = []
    if on_sockets and len(hosts) < len(everyone):
        findings = [Finding(Component.HOST, some(hosts), "NCCL uses plain sockets", expected, action, hosts)]
    elif unused:
        findings = [Finding(Component.FLEET, "every host", "NCCL uses plain sockets", expected, action)]
    return judged("fabric", findings, f"NCCL uses {', '.join(names)}", FAIL if unused else WARN)


FABRIC = Procedure(
    "fabric",
    "NCCL uses the fast network that the hosts have, and all-reduce over all ranks reaches its floor.",
    run,
    Stage.WHOLE,
    ("collectives", "fabric"),
)
