# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What the NICs say of themselves: their rates against each other's, and the errors that they counted under load."""

import collections
import statistics

from seatrial.acceptance.health.judge import usual_of
from seatrial.acceptance.orders import Seat
from seatrial.acceptance.stations import Describe, Station
from seatrial.acceptance.trial import Trial
from seatrial.cluster.ports import Nic
from seatrial.results.findings import Component, Finding, judged
from seatrial.results.result import SKIP, Check

_ACTION = "Reseat or replace its cable, and check its switch port."
_FEW_LOSSES = 1000


def check_nics(trial: Trial) -> Check:
    seats = [Seat(host) for host in trial.hosts]
    work = [((seat,), Describe(trial.crew.contact(seat)[0])) for seat in seats]
    outcomes = trial.run(work, trial.fleet.join_pair + trial.patience)
    after = {each.seats[0].host: each.answers[0] for each in outcomes if each.answers}
    if not any(station.nics for station in after.values()):
        return Check.not_applicable("NICs", "the ranks talk over loopback")
    findings = judge_nics({host: trial.stations[Seat(host)] for host in after}, after)
    if not findings and not all(nic.errors or nic.losses for station in after.values() for nic in station.nics):
        return Check("NICs", SKIP, "their error counters cannot be read")
    return judged("NICs", findings, "like NICs declare the same rate, and none counted an error", trial.slowness)


def judge_nics(before: dict[str, Station], after: dict[str, Station]) -> list[Finding]:
    """Only growth counts: a total may date from the day the cable was plugged in."""
    growth = {(host, nic.name): _growth(before[host], nic) for host, station in after.items() for nic in station.nics}
    by_counter, rates = collections.defaultdict(list), collections.defaultdict(list)
    for counts in growth.values():
        for name, count in counts.items():
            by_counter[name].append(count)
    for station in after.values():
        rates[station.network_kind].append(station.line_rate or 0)
    most_lost = {name: max(_FEW_LOSSES, 10 * statistics.median_low(counts)) for name, counts in by_counter.items()}
    usual_rates = {kind: usual_of(each) for kind, each in rates.items()}

    findings = []
    for host, station in after.items():
        for nic in station.nics:
            own = growth[host, nic.name].items()
            grown = (f"{name} grew by {n}" for name, n in own if n > (most_lost[name] if name in nic.losses else 0))
            if text := ", ".join(grown):
                findings.append(Finding(Component.NIC, f"{nic.name} on {host}", text, "no growth", _ACTION, [host]))
        if station.line_rate and station.line_rate < (usual := usual_rates[station.network_kind]):
            measured, expected = f"its NICs declare {8 * station.line_rate:g} Gb/s", f"its peers' {8 * usual:g}"
            findings.append(Finding(Component.NIC, host, measured, expected, _ACTION, [host]))
    return findings


def _growth(before: Station, nic: Nic) -> dict[str, int]:
    earlier = next((each.errors | each.losses for each in before.nics if each.name == nic.name), {})
    return {name: count - earlier.get(name, count) for name, count in (nic.errors | nic.losses).items()}
