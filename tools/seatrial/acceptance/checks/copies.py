# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Copies between a host and its accelerators, against the PCIe rate."""

import msgspec

from seatrial.acceptance.orders import Order, Seat
from seatrial.acceptance.peers import Sample
from seatrial.acceptance.speeds import Look, Measure, look_until_sure
from seatrial.acceptance.stations import Station
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.results.findings import Finding, judged
from seatrial.results.result import Check

# Azure's health checks ask 48 GB/s of PCIe 5 x16 and 21 of PCIe 4: 75% and 66% of the signalling rate.
_SHARE_OF_PCIE = 0.55


class Copied(msgspec.Struct, frozen=True):
    to_device: list[float]
    to_host: list[float]
    wrong: int


class Copy(Order[Copied], frozen=True):
    probe = "copies"
    answer = Copied


def _floor(trial: Trial, station: Station) -> float | None:
    return trial.floor("copy_bandwidth") or (station.pcie_rate and _SHARE_OF_PCIE * station.pcie_rate)


_ACTION = "Check the width of its PCIe link, and reseat it."
_TO_DEVICE, _TO_HOST = Measure("GB/s to the device", _ACTION, _floor), Measure("GB/s to the host", _ACTION, _floor)


def run(trial: Trial) -> list[Check]:
    if trial.on_cpu:
        return [Check.not_applicable("copies", "there is no accelerator to copy to")]
    findings: dict[str, Finding] = {}

    def look() -> Look:
        answers: dict[Seat, Copied] = {}
        for rank in range(trial.crew.per_node):  # In turn, since neighbours may share a PCIe switch.
            found, mishaps = trial.alone(Copy(), 2, [Seat(host, rank) for host in trial.hosts])
            answers |= found
            findings.update({each.subject: each for each in mishaps})
        faults = {seat: f"{each.wrong} copies came back changed" for seat, each in answers.items() if each.wrong}
        findings.update({each.subject: each for each in trial.blame(faults, len(answers), "none", _ACTION)})
        return {
            _TO_DEVICE: {seat: Sample.mean_of(each.to_device) for seat, each in answers.items()},
            _TO_HOST: {seat: Sample.mean_of(each.to_host) for seat, each in answers.items()},
        }

    speed = look_until_sure(trial, look).checks(trial, "copy speed")
    return [judged("copies", list(findings.values()), "random data comes back unchanged"), *speed]


COPIES = Procedure(
    "copies",
    "Random data goes to each accelerator and comes back unchanged, at its peers' speed and near its PCIe rate.",
    run,
    Stage.PARTS,
    ("copies",),
    in_test=False,
)
