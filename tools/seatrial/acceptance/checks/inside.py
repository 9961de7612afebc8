# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""All-reduce among the ranks of each host, which runs over NVLink where there is one."""

from seatrial.acceptance.checks.collectives import Collectives, bus_bandwidth
from seatrial.acceptance.peers import Sample
from seatrial.acceptance.speeds import Look, Measure, look_until_sure
from seatrial.acceptance.stations import Station
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.results.findings import Finding, judged
from seatrial.results.result import Check

_DEVICES_OF_THE_TABLE = 8
_REPEATS = 10


def _floor(trial: Trial, station: Station) -> float | None:
    is_tabled = trial.crew.per_node == _DEVICES_OF_THE_TABLE
    return trial.floor("host_busbw", station if is_tabled else None)


_BUSBW = Measure("GB/s inside the host", "Check the links between its devices.", _floor, is_of_host=True)


def run(trial: Trial) -> list[Check]:
    if trial.crew.per_node == 1:
        return [Check.not_applicable("inside", "each host has one rank")]
    order = Collectives(["all_reduce"], [1 << 23 if trial.on_cpu else trial.block], _REPEATS)
    findings: dict[str, Finding] = {}

    def look() -> Look:
        work = [(trial.seats_of([host]), order) for host in trial.hosts]
        outcomes = trial.run(work, trial.fleet.join_pair + 2 * trial.patience)
        timings = {each.seats[0]: [answer[0] for answer in each.answers] for each in outcomes if each.answers}
        faults = {seat: "a wrong sum" for seat, ranks in timings.items() if any(each.wrong for each in ranks)}
        wrong = trial.blame(
            faults, len(timings), "exact sums", "Drain the host, and test the links between its devices."
        )
        findings.update({each.subject: each for each in (*trial.mishaps(outcomes), *wrong)})
        return {_BUSBW: {seat: Sample.mean_of(bus_bandwidth(ranks)) for seat, ranks in timings.items()}}

    speed = look_until_sure(trial, look).checks(trial, "inside speed")
    return [judged("inside", list(findings.values()), "all-reduce inside each host gives exact sums"), *speed]


INSIDE = Procedure(
    "inside",
    "All-reduce among the ranks of each host is exact, and as fast as on its peers and as its devices' links allow.",
    run,
    Stage.PARTS,
    ("collectives",),
    in_test=False,
)
