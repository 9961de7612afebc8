# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""From looks at some parts' speeds to findings and charts. Pure."""

import collections
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from seatrial.acceptance.orders import Seat
from seatrial.acceptance.peers import Comparison, Sample, compare
from seatrial.acceptance.plan import MOST_LOOKS
from seatrial.acceptance.stations import Station
from seatrial.acceptance.trial import Trial
from seatrial.results.findings import Chart, Component, Finding, judged
from seatrial.results.result import SKIP, Check


@dataclass(frozen=True)
class Measure:
    name: str
    """With its unit."""
    action: str
    floor: Callable[[Trial, Station], float | None] = lambda _trial, _station: None
    is_of_host: bool = False
    least_margin_on_cpu: float = 0.0
    in_summary: bool = True


Look = Mapping[Measure, Mapping[Seat, Sample]]


@dataclass
class Judgement:
    findings: list[Finding] = field(default_factory=list)
    charts: dict[str, Chart] = field(default_factory=dict)
    medians: dict[str, float] = field(default_factory=dict)
    unjudged: list[str] = field(default_factory=list)
    in_doubt: bool = False

    def checks(self, trial: Trial, name: str, more_speeds: Mapping[str, float] | None = None) -> list[Check]:
        good = "median " + ", ".join(f"{value:.3g} {measure}" for measure, value in self.medians.items())
        check = judged(name, self.findings, good, trial.slowness, {**self.medians, **(more_speeds or {})}, self.charts)
        if trial.plan.is_quick or not self.unjudged:
            return [check]
        why = f"no floor is known for {'; '.join(self.unjudged)}, so only unlike speeds would show. --expect gives one"
        return [check, Check(f"{name} floor", SKIP, why)]


def look_until_sure(trial: Trial, look: Callable[[], Look]) -> Judgement:
    """All parts are measured again, since only speeds from the same minutes can be compared."""
    looks: list[Look] = []
    while True:
        looks.append(look())
        judgement = judge_looks(trial, looks)
        if not judgement.in_doubt or len(looks) == MOST_LOOKS:
            return judgement


def judge_looks(trial: Trial, looks: Sequence[Look]) -> Judgement:
    judgement, named = Judgement(), set[Seat | str]()
    has_floor: dict[str, bool] = collections.defaultdict(bool)
    for measure, samples in looks[-1].items():
        kinds = collections.defaultdict(list)
        for seat in samples:
            if all(seat in look.get(measure, ()) for look in looks):
                kinds[trial.stations[seat].kind].append(seat)
        for kind, seats in kinds.items():
            floor = measure.floor(trial, trial.stations[seats[0]])
            of_kind = [{seat: look[measure][seat] for seat in seats} for look in looks]
            margin = max(trial.least_margin, measure.least_margin_on_cpu * trial.on_cpu)
            comparison = compare(of_kind, margin, floor)
            judgement.in_doubt |= comparison.in_doubt
            has_floor[kind] |= floor is not None
            if comparison.all_slow and kind not in named:
                named.add(kind)
                judgement.findings.append(_all_slow(trial, measure, kind, comparison, floor or 0))
            # One finding for each part, though a slow one is slow by most measures.
            judgement.findings += [
                _slow(trial, measure, seat, comparison) for seat in comparison.slow if seat not in named
            ]
            named.update(comparison.slow)
            label = measure.name if len(kinds) == 1 else f"{measure.name} of {kind}"
            judgement.charts[label] = chart_of(comparison.values, max(comparison.least, floor or 0))
            if measure.in_summary:
                judgement.medians[label] = statistics.median(comparison.values.values())
    judgement.unjudged = [kind for kind, known in has_floor.items() if not known]
    return judgement


def chart_of(values: Mapping[Seat, float], floor: float | None) -> Chart:
    worst: dict[str, float] = {}
    for seat, value in values.items():
        worst[seat.host] = min(value, worst.get(seat.host, value))
    return Chart({host: float(f"{value:.4g}") for host, value in worst.items()}, floor)


def _slow(trial: Trial, measure: Measure, seat: Seat, comparison: Comparison[Seat]) -> Finding:
    value, level = comparison.values[seat], comparison.norm.level
    part = Component.HOST if measure.is_of_host or trial.stations[seat].on_cpu else Component.DEVICE
    return Finding(
        part,
        seat.host if measure.is_of_host else trial.name(seat),
        f"{value:.3g} {measure.name}, {value / level:.0%} of its peers' {level:.3g}",
        f"at least {comparison.least:.3g}",
        measure.action,
        [seat.host],
    )


def _all_slow(trial: Trial, measure: Measure, kind: str, comparison: Comparison[Seat], floor: float) -> Finding:
    hosts = list(dict.fromkeys(seat.host for seat in comparison.values))
    measured, expected = f"{comparison.norm.level:.3g} {measure.name}", f"at least {floor:.3g}"
    if len(hosts) == 1:
        return Finding(Component.HOST, hosts[0], measured, expected, measure.action, hosts)
    action = "No host stands out, so look at what they share: drivers, settings, power and cooling."
    return Finding(Component.FLEET, f"every {kind}", measured, expected, action, [], hosts[:2])


def against_floors(name: str, good: str, speeds: Mapping[str, float], floors: Mapping[str, float | None]) -> Check:
    """For speeds of the whole cluster, which have no peers."""
    action = "No host stands out. Compare the settings with those that the floor was measured with."
    findings = [
        Finding(Component.FLEET, "the cluster", f"{speeds[measure]:.3g} {measure}", f"at least {floor:.3g}", action)
        for measure, floor in floors.items()
        if floor and speeds[measure] < floor
    ]
    if not any(floors.values()):
        return Check(name, SKIP, f"{good}, and no floor is known. --expect gives one", speeds=dict(speeds))
    return judged(name, findings, good, speeds=speeds)
