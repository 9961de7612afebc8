# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What the NICs say of themselves: their rates against each other's, and the errors that they counted under load."""

import collections

from seatrial.acceptance.orders import Seat
from seatrial.acceptance.stations import Describe, Station
from seatrial.acceptance.trial import Trial
from seatrial.results.findings import Component, Finding, judged
from seatrial.results.result import SKIP, Check

_ACTION = "Reseat or replace its cable, and check its switch port."


def check_nics(trial: Trial) -> Check:
    seats = [Seat(host) for host in trial.hosts]
    work = [((seat,), Describe(trial.crew.contact(seat)[0])) for seat in seats]
    outcomes = trial.run(work, trial.fleet.join_pair + trial.patience)
    after = {each.seats[0].host: each.answers[0] for each in outcomes if each.answers}
    if not any(station.nics for station in after.values()):
        return Check.not_applicable("NICs", "the ranks talk over loopback")
    findings = judge_nics({host: trial.stations[Seat(host)] for host in after}, after)
    if not findings and not all(nic.errors for station in after.values() for nic in station.nics):
        return Check("NICs", SKIP, "their error counters cannot be read")
    return judged("NICs", findings, "like NICs declare the same rate, and none counted an error", trial.slowness)


def judge_nics(before: dict[str, Station], after: dict[str, Station]) -> list[Finding]:
    """Only growth counts: a total may date from the day the cable was plugged in."""
    findings = []
    rates: dict[str, collections.Counter[float]] = collections.defaultdict(collections.Counter)
    for station in after.values():
        rates[station.network_kind][station.line_rate or 0] += 1
    for host, station in after.items():
        earlier = {nic.name: nic.errors for nic in before[host].nics}
        for nic in station.nics:
            counts = {name: count - earlier.get(nic.name, {}).get(name, count) for name, count in nic.errors.items()}
            if grown := ", ".join(f"{name} grew by {count}" for name, count in counts.items() if count > 0):
                findings.append(Finding(Component.NIC, f"{nic.name} on {host}", grown, "no growth", _ACTION, [host]))
        usual, _ = max(rates[station.network_kind].items(), key=lambda entry: (entry[1], entry[0]))
        if station.line_rate and station.line_rate < usual:
            measured, expected = f"its NICs declare {8 * station.line_rate:g} Gb/s", f"its peers' {8 * usual:g}"
            findings.append(Finding(Component.NIC, host, measured, expected, _ACTION, [host]))
    return findings
