# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Plain TCP between all hosts. It takes one round, and spares the later checks a pair that would hang."""

import collections
import itertools

from seatrial.acceptance.attribution import HostPair, attribute
from seatrial.acceptance.orders import Order, Seat
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.base.console import some
from seatrial.results.findings import Component, Finding, judged
from seatrial.results.result import SKIP, Check

_EXPECTED = "small and full-sized packets to arrive"


class Reach(Order[dict[int, bool]], frozen=True):
    """The answer has the hosts that were not reached, and for each whether small packets did get through."""

    probe = "reach"
    answer = dict[int, bool]
    contacts: list[tuple[str, int]]
    own: int
    seconds: float


def run(trial: Trial) -> list[Check]:
    if len(trial.hosts) < 2:
        return [Check("reach", SKIP, "there is only one host")]
    missed = _sweep(trial)
    if missed:
        missed = {pair: small for pair, small in _sweep(trial).items() if pair in missed}
    hosts = trial.hosts
    findings = judge(hosts, {pair: small for pair, small in missed.items() if not trial.crew.lost.keys() & pair})
    trial.left_out.update(host for finding in findings for host in finding.hosts)
    return [judged("reach", findings, f"each of {len(hosts)} hosts reaches every other, with full-sized packets too")]


def judge(hosts: list[str], missed: dict[HostPair, bool]) -> list[Finding]:
    """`missed` is by sender and receiver."""
    bad: dict[HostPair, str] = {}
    for (source, target), small in missed.items():
        what = "full-sized packets vanish" if small else "nothing gets through"
        bad.setdefault((min(source, target), max(source, target)), f"{what} from {source} to {target}")
    partners = collections.Counter(host for pair in bad for host in pair)
    cut_off = [host for host in hosts if partners[host] == len(hosts) - 1]
    if len(hosts) - len(cut_off) < 2:  # No sound pair is left to show that the fault is theirs.
        cut_off = []
    action = "Check its firewall, and that its MTU and its switch port's agree."
    findings = []
    for host in cut_off:
        evidence = some((what for pair, what in bad.items() if host in pair), 2)
        witnesses = [other for other in hosts if other not in cut_off][:2]
        findings.append(Finding(Component.NIC, host, evidence, _EXPECTED, action, [host], witnesses))
    rest = {pair: what for pair, what in bad.items() if not set(pair) & set(cut_off)}
    involved = sorted({host for pair in rest for host in pair})
    good = (pair for pair in itertools.combinations(involved, 2) if pair not in bad)
    return findings + attribute(rest, good, _EXPECTED, is_outage=True, switches={})


def _sweep(trial: Trial) -> dict[HostPair, bool]:
    hosts = trial.hosts
    contacts, seconds = [trial.crew.contact(Seat(host)) for host in hosts], 4 + len(hosts) / 200
    work = [((Seat(host),), Reach(contacts, own, seconds)) for own, host in enumerate(hosts)]
    outcomes = trial.run(work, seconds + trial.fleet.join_pair + trial.patience)
    return {
        (outcome.seats[0].host, hosts[target]): small
        for outcome in outcomes
        for answer in outcome.answers
        for target, small in answer.items()
    }


REACH = Procedure(
    "reach",
    "Every host reaches every other over TCP, with small packets and with full-sized ones.",
    run,
    Stage.PARTS,
    ("reach",),
    in_test=False,
)
