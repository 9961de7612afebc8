# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Which of some like parts are slow: against the healthy ones, and against a floor. Pure."""

import math
import statistics
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Part = TypeVar("Part", bound=Hashable)

_DEVIATIONS = 5.5  # Of 32,768 healthy devices, one is this far down in one fleet of a thousand.
_WIDEST_MARGIN = 0.7
_SUSPICION, _CERTAINTY = 0.6, 1.5  # Of the margin. Between the two, a part costs another look.
_FEWEST_FOR_A_SPREAD = 8
_MEDIAN_DEVIATION_TO_STANDARD = 1.4826
_UNMISTAKABLE_GAP = 0.4


@dataclass(frozen=True)
class Sample:
    value: float
    noise: float = 0.0
    """Its standard error, as a share of it."""

    @classmethod
    def mean_of(cls, values: Sequence[float]) -> "Sample":
        mean = math.fsum(values) / len(values)
        if len(values) < 2 or not mean:
            return cls(mean)
        variance = math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
        return cls(mean, math.sqrt(variance / len(values)) / mean)


@dataclass(frozen=True)
class Norm:
    """What the healthy parts do, and how far below it one may be by chance."""

    level: float
    margin: float

    @property
    def least(self) -> float:
        return self.level * (1 - self.margin)

    @property
    def suspicious(self) -> float:
        return self.level * (1 - _SUSPICION * self.margin)


def norm_of(samples: Iterable[Sample], least_margin: float) -> Norm:
    """It holds with up to half of the parts slow; and with up to nine in ten, if they are far slower."""
    ranked = sorted(samples, key=lambda sample: -sample.value)
    anchor, top = ranked[(len(ranked) - 1) // 2].value, ranked[len(ranked) // 10].value
    if anchor < top * (1 - max(_UNMISTAKABLE_GAP, least_margin)):
        anchor = top
    healthy = [sample for sample in ranked if sample.value >= anchor * (1 - least_margin)]
    level = statistics.median_high(sample.value for sample in healthy)
    deviation = statistics.median(sample.noise for sample in healthy)
    if len(healthy) >= _FEWEST_FOR_A_SPREAD and level:
        spread = statistics.median(abs(sample.value / level - 1) for sample in healthy)
        deviation = max(deviation, spread * _MEDIAN_DEVIATION_TO_STANDARD)
    return Norm(level, max(least_margin, min(_DEVIATIONS * deviation, _WIDEST_MARGIN)))


@dataclass(frozen=True)
class Comparison(Generic[Part]):
    values: dict[Part, float]
    norm: Norm
    least: float
    """What a part must reach."""
    slow: list[Part]
    """In every look, and in all of them together."""
    all_slow: bool
    """Even the healthy level is below the floor."""
    in_doubt: bool
    """Another look could change the outcome."""


def compare(looks: Sequence[Mapping[Part, Sample]], least_margin: float, floor: float | None) -> Comparison[Part]:
    """Each look measured the same parts, over the same time."""
    pooled = {part: _pooled([look[part] for look in looks]) for part in looks[-1]}
    norm = norm_of(pooled.values(), least_margin)
    all_slow = floor is not None and norm.level < floor
    own_floor = 0.0 if all_slow else floor or 0.0
    bars = [
        max(norm_of(look.values(), least_margin).level * (1 - _SUSPICION * norm.margin), own_floor) for look in looks
    ]
    suspects = [part for part in pooled if all(look[part].value < bar for look, bar in zip(looks, bars, strict=True))]
    least = max(norm.least, own_floor)
    slow = [part for part in suspects if pooled[part].value < least]
    beyond_doubt = 0.0 if len(looks) == 1 else norm.level * (1 - _CERTAINTY * norm.margin)
    in_doubt = any(pooled[part].value >= beyond_doubt for part in suspects) or (all_slow and len(looks) == 1)
    return Comparison({part: each.value for part, each in pooled.items()}, norm, least, slow, all_slow, in_doubt)


def _pooled(samples: Sequence[Sample]) -> Sample:
    count = len(samples)
    return Sample(sum(each.value for each in samples) / count, math.hypot(*(each.noise for each in samples)) / count)
