# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What two ranks measured between them, and what is wrong with it. Pure."""

import collections
import enum
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from seatrial.acceptance.orders import Seat
from seatrial.acceptance.peers import Norm, Sample, norm_of
from seatrial.acceptance.stations import Station
from seatrial.acceptance.trial import Trial

# TCP carries 94% of a line's rate. NCCL's share is not measured here, and it may use half of a rank's NICs.
_SHARE_OVER_TCP, _SHARE_OVER_RDMA = 0.7, 0.4
ONE_STREAM = 0.3
"""GB/s that a single TCP stream is sure to carry. Beyond it, the CPU or a cloud's limit on a flow may be the bound."""
_LATENCY_FACTOR, _LATENCY_SLACK = 5, 1e-3
_LOSS, _QUICK_LOSS, _FEWEST_RESENT = 0.005, 0.02, 20
_MOST_STALL_EXCUSED = 0.75


class Symptom(enum.IntEnum):
    """The gravest comes last."""

    NONE = 0
    DOUBTFUL = 1
    LAGGING = 2
    SLOW = 3
    LOSSY = 4
    CORRUPT = 5
    BROKEN = 6


@dataclass(frozen=True, slots=True)
class Flow:
    source: Seat
    target: Seat
    rate: Sample
    wrong: int = 0
    segments: int = 0
    resent: int = 0
    stalled: float = 0.0
    """The shares of its time that each end waited for a core, added up."""

    @property
    def loss(self) -> float:
        return self.resent / self.segments if self.resent >= _FEWEST_RESENT else 0.0


@dataclass(slots=True)
class Meeting:
    seats: tuple[Seat, Seat]
    flows: list[Flow]
    delay: float = 0.0
    """In the quickest round trip."""
    delay_in_transit: float = 0.0
    """The mean, less the ends' waits for a core. On busy cores, even the quickest trip can cost a time slice."""
    wrong: int = 0
    """Of the small messages."""
    failure: str | None = None

    @property
    def hosts(self) -> tuple[str, str]:
        one, other = sorted(seat.host for seat in self.seats)
        return one, other

    def partner_of(self, seat: Seat) -> Seat:
        return self.seats[seat == self.seats[0]]


@dataclass(frozen=True)
class Standard:
    """For the paths of one kind of NIC."""

    norm: Norm
    floor: float | None
    line_rate: float | None
    delay: float
    loss: float

    @property
    def all_slow(self) -> bool:
        return self.floor is not None and self.norm.level < self.floor

    @property
    def least(self) -> float:
        return self.least_at(1.0)

    def least_at(self, pace: float) -> float:
        """For ends that could run for this share of the time. A floor holds whatever they did."""
        return max(self.norm.least * pace, 0.0 if self.all_slow else self.floor or 0.0)


class Yardstick:
    """Healthy is what each rank does with its best partner: with half of the hosts bad, most pairs are."""

    def __init__(self, trial: Trial, meetings: Iterable[Meeting]) -> None:
        self._trial = trial
        self.most_loss = _QUICK_LOSS if trial.plan.is_quick else _LOSS
        self._kinds = {seat: station.network_kind for seat, station in trial.stations.items()}
        self._host_rates: dict[str, float] = collections.defaultdict(float)
        for seat, station in trial.stations.items():
            self._host_rates[self._kinds[seat]] = max(self._host_rates[self._kinds[seat]], station.line_rate or 0.0)
        by_kind = collections.defaultdict(list)
        for meeting in meetings:
            if meeting.flows:
                by_kind[self._kind_of(meeting)].append(meeting)
        self.standards = {kind: self._standard(kind, of_kind) for kind, of_kind in by_kind.items()}

    def symptom(self, meeting: Meeting) -> Symptom:
        standard = self.standards.get(self._kind_of(meeting))
        if meeting.failure:
            return Symptom.BROKEN
        if meeting.wrong or any(flow.wrong for flow in meeting.flows):
            return Symptom.CORRUPT
        if standard is None:
            return Symptom.NONE
        rate = min(flow.rate.value for flow in meeting.flows)
        if max(flow.loss for flow in meeting.flows) > self._allowed_loss(standard):
            return Symptom.LOSSY
        if any(flow.rate.value < standard.least_at(self._pace(flow)) for flow in meeting.flows):
            return Symptom.SLOW
        if min(meeting.delay, meeting.delay_in_transit) > standard.delay * _LATENCY_FACTOR + _LATENCY_SLACK:
            return Symptom.LAGGING
        return Symptom.DOUBTFUL if rate < standard.norm.suspicious else Symptom.NONE

    def evidence(self, meeting: Meeting) -> tuple[str, str]:
        """What was measured, and what was expected."""
        symptom, ends = self.symptom(meeting), " and ".join(map(self._trial.name, sorted(meeting.seats)))
        if symptom is Symptom.BROKEN:
            return f"the exchange of {ends} failed ({meeting.failure})", "it to finish"
        if symptom is Symptom.CORRUPT:
            flow = max(meeting.flows, key=lambda each: each.wrong)
            return f"{meeting.wrong + flow.wrong} messages arrived changed {self._route(flow)}", "none"
        standard, slowest = self.standards[self._kind_of(meeting)], min(meeting.flows, key=lambda each: each.rate.value)
        if symptom is Symptom.LAGGING:
            measured = f"a latency of {meeting.delay * 1e6:.0f} us between {ends}"
            return measured, f"about its peers' {standard.delay * 1e6:.0f} us"
        if slowest.rate.value >= standard.least:
            flow = max(meeting.flows, key=lambda each: each.loss)
            return (
                f"{flow.loss:.1%} of packets were sent again {self._route(flow)}",
                f"under {self._allowed_loss(standard):.1%}",
            )
        rate, level = slowest.rate.value, standard.norm.level
        loss = f", with {slowest.loss:.1%} sent again" if slowest.loss else ""
        measured = f"{rate:.3g} GB/s {self._route(slowest)}, {rate / level:.0%} of its peers' {level:.3g}{loss}"
        return measured, f"at least {standard.least:.3g}"

    def _pace(self, flow: Flow) -> float:
        """A quick plan repeats a pair within a second or two, and other work on its cores can outlast that."""
        is_excused = self._trial.plan.is_quick and self._trial.on_cpu
        return 1 - min(flow.stalled, _MOST_STALL_EXCUSED) if is_excused else 1.0

    def _allowed_loss(self, standard: Standard) -> float:
        return max(self.most_loss, 3 * standard.loss)

    def _route(self, flow: Flow) -> str:
        return f"from {self._trial.name(flow.source)} to {self._trial.name(flow.target)}"

    def _kind_of(self, meeting: Meeting) -> str:
        """That of the slower end."""
        one, other = self._kinds[meeting.seats[0]], self._kinds[meeting.seats[1]]
        return one if one == other else min(one, other, key=lambda kind: (self._host_rates[kind], kind))

    def _standard(self, kind: str, meetings: list[Meeting]) -> Standard:
        rates: dict[Seat, Sample] = {}
        delays: dict[Seat, float] = {}
        losses: dict[Seat, float] = {}
        for meeting in meetings:
            for flow in meeting.flows:
                seat = flow.source
                if seat not in rates or flow.rate.value > rates[seat].value:
                    rates[seat] = flow.rate
                delays[seat] = min(meeting.delay, delays.get(seat, meeting.delay))
                losses[seat] = min(flow.loss, losses.get(seat, 1.0))
        trial = self._trial
        station = next(trial.stations[seat] for seat, each in self._kinds.items() if each == kind)
        at_once = -(-trial.crew.per_node // trial.fleet.turns)
        line_rate = self._host_rates[kind] / at_once or None
        floor = trial.floor("link_bandwidth") or (line_rate and floor_of(station, line_rate))
        # The best of several is too high and too even, so it only picks out the healthy flows.
        least = norm_of(rates.values(), trial.least_margin).least
        healthy = [flow.rate for meeting in meetings for flow in meeting.flows if flow.rate.value >= least]
        norm = norm_of(healthy, trial.least_margin)
        return Standard(
            norm, floor, line_rate, statistics.median_low(delays.values()), statistics.median_low(losses.values())
        )


def uses_rdma(station: Station) -> bool:
    return any(nic.is_rdma for nic in station.nics)


def floor_of(station: Station, line_rate: float) -> float:
    return _SHARE_OVER_RDMA * line_rate if uses_rdma(station) else _SHARE_OVER_TCP * min(line_rate, ONE_STREAM)
