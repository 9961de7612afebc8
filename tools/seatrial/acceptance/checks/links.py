# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Every rank's path to other hosts: measure in rounds, confirm the suspects, and name the part at fault."""

import collections
import functools
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from seatrial.acceptance import paths
from seatrial.acceptance.attribution import attribute
from seatrial.acceptance.nics import check_nics
from seatrial.acceptance.orders import Seat
from seatrial.acceptance.paths import Meeting, Symptom, Yardstick
from seatrial.acceptance.plan import CONFIRMING_ROUNDS, link_rounds
from seatrial.acceptance.rounds import meet, packed, with_trusted_partners
from seatrial.acceptance.speeds import chart_of
from seatrial.acceptance.trial import Procedure, Stage, Trial
from seatrial.base.console import some
from seatrial.results.findings import Component, Finding, judged
from seatrial.results.result import FAIL, SKIP, Check

_MOST_HOSTS_IN_A_TABLE = 64
_PARTNERS_TO_CONFIRM = 2
Evidence = list[tuple[Meeting, Symptom]]


@dataclass
class Record:
    """All meetings so far, and what they say of each rank."""

    yardstick: Yardstick
    meetings: Evidence = field(default_factory=list)
    of_seat: dict[Seat, Evidence] = field(default_factory=lambda: collections.defaultdict(list))
    trusted: set[Seat] = field(default_factory=set)
    """A rank that was sound with one partner has a sound NIC."""

    def add(self, meetings: list[Meeting]) -> Evidence:
        new = [(meeting, self.yardstick.symptom(meeting)) for meeting in meetings]
        self.meetings += new
        for meeting, symptom in new:
            for seat in meeting.seats:
                self.of_seat[seat].append((meeting, symptom))
            self.trusted.update(meeting.seats if symptom is Symptom.NONE else ())
        return new

    def suspects(self) -> list[Seat]:
        return [seat for seat in self.of_seat if seat not in self.trusted]

    def proof_against(self, seat: Seat) -> Evidence:
        """Its bad meetings with trusted partners, if they are at least two, and the greater part."""
        witnessed = [entry for entry in self.of_seat[seat] if entry[0].partner_of(seat) in self.trusted]
        bad = [entry for entry in witnessed if entry[1] > Symptom.DOUBTFUL]
        return bad if len(bad) >= _PARTNERS_TO_CONFIRM and 2 * len(bad) > len(witnessed) else []


def run(trial: Trial) -> list[Check]:
    hosts = sorted(trial.hosts, key=lambda host: trial.stations[Seat(host)].switch or "")
    if len(hosts) < 2:
        return [Check("links", SKIP, "all ranks are on one host")]
    meetings = []
    for pairs in link_rounds(len(hosts)):
        ranks = range(trial.crew.per_node)
        meetings += meet(trial, [(Seat(hosts[a], rank), Seat(hosts[b], rank)) for a, b in pairs for rank in ranks])
    record = Record(Yardstick(trial, meetings))
    record.add(meetings)
    guilty = _confirm_suspects(trial, record, hosts)
    lasting, passing = _repeat_the_rest(trial, record, guilty)

    findings = (
        _of_guilty(trial, record, guilty) + _of_paths(trial, record, lasting) + _of_fleet(record.yardstick, hosts)
    )
    findings += _of_passing_corruption(record, passing)
    blamed = {host for finding in findings for host in finding.hosts}
    in_use = [flow.rate.value for each, _ in record.meetings if blamed.isdisjoint(each.hosts) for flow in each.flows]
    trial.link_rate = min(in_use, default=None)
    symptoms = [each for proof in (*guilty.values(), lasting, passing) for _, each in proof]
    status = FAIL if max(symptoms, default=Symptom.NONE) >= Symptom.CORRUPT else trial.slowness
    return [_check(record, hosts, findings, status), *_unjudged(trial, record.yardstick), check_nics(trial)]


def _confirm_suspects(trial: Trial, record: Record, hosts: list[str]) -> dict[Seat, Evidence]:
    place, seen_again = {host: number for number, host in enumerate(hosts)}, set[Seat]()
    for _ in range(CONFIRMING_ROUNDS):
        waiting = [seat for seat in record.suspects() if seat not in seen_again or not record.proof_against(seat)]
        met = {(seat, meeting.partner_of(seat)) for seat in waiting for meeting, _ in record.of_seat[seat]}
        partners = (seat for seat in record.trusted if seat.host not in trial.crew.lost)
        if not waiting or not (pairs := with_trusted_partners(waiting, partners, met, place)):
            break
        seen_again.update(meeting.seats[0] for meeting, _ in record.add(meet(trial, pairs)))
    return {seat: proof for seat in record.suspects() if (proof := record.proof_against(seat))}


def _repeat_the_rest(trial: Trial, record: Record, guilty: dict[Seat, Evidence]) -> tuple[Evidence, Evidence]:
    """The bad meetings that no guilty rank explains: those that are bad again, and those that corrupted data once."""
    unexplained = [
        (meeting, symptom)
        for meeting, symptom in record.meetings
        if symptom > Symptom.DOUBTFUL and guilty.keys().isdisjoint(meeting.seats)
    ]
    lasting = _bad_again(trial, record, unexplained)
    return lasting, [] if lasting else [entry for entry in unexplained if entry[1] is Symptom.CORRUPT]


def _bad_again(trial: Trial, record: Record, bad: Evidence) -> Evidence:
    pairs = dict.fromkeys(meeting.seats for meeting, _ in bad)
    repeated = [entry for each in packed(pairs, CONFIRMING_ROUNDS) for entry in record.add(meet(trial, each))]
    return [entry for entry in repeated if entry[1] > Symptom.DOUBTFUL]


def _of_guilty(trial: Trial, record: Record, guilty: dict[Seat, Evidence]) -> list[Finding]:
    by_host = collections.defaultdict(list)
    for seat in guilty:
        by_host[seat.host].append(seat)
    findings = []
    for host, seats in by_host.items():
        proof, subject = guilty[seats[0]], _part_of(trial, seats, host)
        measured, expected = record.yardstick.evidence(max(proof, key=lambda entry: entry[1])[0])
        witnesses = list(dict.fromkeys(meeting.partner_of(seats[0]).host for meeting, _ in proof))
        action = f"It is so with {some(witnesses, 3)}, which are sound. Check its NIC, its cable and its switch port."
        findings.append(Finding(Component.NIC, subject, measured, expected, action, [host], witnesses[:2]))
    return findings


def _part_of(trial: Trial, seats: Iterable[Seat], host: str) -> str:
    """Its ranks among `seats`, unless they are all that it has."""
    own = sorted({seat for seat in seats if seat.host == host})
    return host if len(own) == trial.crew.per_node else some(map(trial.name, own))


def _of_paths(trial: Trial, record: Record, lasting: Evidence) -> list[Finding]:
    if not lasting:
        return []
    gravest_first = sorted(lasting, key=lambda entry: -entry[1])
    bad: dict[tuple[str, str], str] = {}
    for meeting, _ in gravest_first:
        bad.setdefault(meeting.hosts, record.yardstick.evidence(meeting)[0])
    good = {meeting.hosts for meeting, symptom in record.meetings if symptom is Symptom.NONE} - bad.keys()
    judge = functools.partial(
        attribute,
        bad,
        good,
        record.yardstick.evidence(gravest_first[0][0])[1],
        is_outage=all(symptom is Symptom.BROKEN for _, symptom in lasting),
        switches={seat.host: station.switch for seat, station in trial.stations.items() if station.switch},
        bad_part_of=functools.partial(_part_of, trial, [seat for meeting, _ in lasting for seat in meeting.seats]),
    )
    findings = judge()
    # Another pair's load may have been the cause. Before hosts are named, their links must be bad by themselves.
    if any(each.hosts for each in findings) and gravest_first[0][1] < Symptom.CORRUPT:
        return judge(needs_load=not _bad_again(trial, record, lasting))
    return findings


def _of_passing_corruption(record: Record, passing: Evidence) -> list[Finding]:
    action = "It did not come again, so neither end is named. Repeat this with a longer budget."
    return [
        Finding(
            Component.LINK,
            "the link " + " - ".join(each.hosts),
            *record.yardstick.evidence(each),
            action,
            [],
            list(each.hosts),
        )
        for each, _ in passing
    ]


def _of_fleet(yardstick: Yardstick, hosts: list[str]) -> list[Finding]:
    action = "No host stands out, so look at what they share: the switches, the drivers and their settings."
    findings = []
    for kind, standard in yardstick.standards.items():
        subject = "every path" + (f" of the NICs {kind}" if len(yardstick.standards) > 1 else "")
        if standard.all_slow:
            declared = f", of the {standard.line_rate:.3g} that the NICs declare" if standard.line_rate else ""
            measured, expected = f"{standard.norm.level:.3g} GB/s at best", f"at least {standard.floor:.3g}{declared}"
            findings.append(Finding(Component.FLEET, subject, measured, expected, action, [], hosts[:4]))
        elif standard.loss > 2 * yardstick.most_loss:
            measured, expected = (
                f"{standard.loss:.1%} of packets were sent again",
                f"under {2 * yardstick.most_loss:.0%}",
            )
            findings.append(Finding(Component.FLEET, subject, measured, expected, action, [], hosts[:4]))
    return findings


def _unjudged(trial: Trial, yardstick: Yardstick) -> list[Check]:
    rates = [standard.line_rate for standard in yardstick.standards.values()]
    if trial.plan.is_quick or trial.contract.link_bandwidth:
        return []
    if not all(rates):
        return [Check("line rate", SKIP, "the NICs declare none, so only unlike speeds would show. --expect gives one")]
    if not paths.uses_rdma(trial.any_station) and any(rate and rate > paths.ONE_STREAM for rate in rates):
        why = f"one TCP stream need not fill these NICs, so only {paths.ONE_STREAM} GB/s of their rate was asked for"
        return [Check("line rate", SKIP, why)]
    return []


def _check(record: Record, hosts: list[str], findings: list[Finding], status: str) -> Check:
    measured = [meeting for meeting, _ in record.meetings if meeting.flows]
    if not measured:
        return judged("links", findings, "", status) if findings else Check("links", SKIP, "no pair of hosts is left")
    rates = {meeting.hosts: min(flow.rate.value for flow in meeting.flows) for meeting in reversed(measured)}
    rate, delay = statistics.median(rates.values()), statistics.median(meeting.delay for meeting in measured)
    best: dict[Seat, float] = collections.defaultdict(float)
    for meeting in measured:
        for seat in meeting.seats:
            best[seat] = max(best[seat], min(flow.rate.value for flow in meeting.flows))
    floor = min(max(each.least, each.floor or 0) for each in record.yardstick.standards.values())
    delays = {meeting.hosts: round(meeting.delay * 1e6, 1) for meeting in measured}
    table = [
        [*map(hosts.index, pair), round(rates[pair], 4), delays[pair]]
        for pair in rates
        if len(hosts) <= _MOST_HOSTS_IN_A_TABLE
    ]
    return judged(
        "links",
        findings,
        f"median of {len(rates)} links: {rate:.3g} GB/s, {delay * 1e6:.0f} us",
        status,
        {"median GB/s": rate},
        {"GB/s with its best partner": chart_of(best, floor)},
        **({"hosts": hosts, "links": table} if table else {}),
    )


LINKS = Procedure(
    "links",
    "Every rank sends random data to its counterparts on other hosts, each way apart and many pairs at once. Singles"
    " out a slow, lossy or corrupting NIC, link or uplink, and a fabric that is below its line rate.",
    run,
    Stage.PARTS,
    ("stream",),
)
