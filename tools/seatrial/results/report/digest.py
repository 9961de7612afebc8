# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What a report keeps of a run's rows. A long run needs no more memory than a short one."""

import collections
import statistics
from collections.abc import Iterable
from typing import Generic, TypeVar

from seatrial.results.metrics import Row, numbers_in, ranks_in

Point = tuple[float, float]
Item = TypeVar("Item")

_MOST_STRETCHES, _MOST_ROWS_BY_RANK = 2000, 32


class Sample(Generic[Item]):
    """Evenly spaced items."""

    def __init__(self, most: int) -> None:
        self.items: list[Item] = []
        self.stride, self.count, self._most = 1, 0, most

    def add(self, item: Item) -> None:
        if self.count % self.stride == 0:
            self.items.append(item)
        self.count += 1
        if len(self.items) > self._most:
            self.items, self.stride = self.items[::2], self.stride * 2


class Series:
    """One metric. Each is thinned by itself, so a sparse one stays whole, and each stretch keeps its extremes."""

    def __init__(self) -> None:
        self._even: Sample[Point] = Sample(_MOST_STRETCHES)
        self._stretches: list[list[Point]] = []

    def add(self, point: Point) -> None:
        self._last = point
        if self._even.count % self._even.stride:
            self._stretches[-1] = _extremes([*self._stretches[-1], point])
        else:
            self._stretches.append([point])
        self._even.add(point)
        if len(self._stretches) > len(self._even.items):
            pairs = (self._stretches[start : start + 2] for start in range(0, len(self._stretches), 2))
            self._stretches = [_extremes([each for stretch in pair for each in stretch]) for pair in pairs]

    def points(self) -> list[Point]:
        return sorted({self._even.items[0], self._last, *(point for each in self._stretches for point in each)})

    def median(self) -> float:
        """Without the first, which pays for warming up."""
        return statistics.median(value for _, value in self._even.items[1:] or self._even.items)


class Digest:
    def __init__(self, rows: Iterable[Row]) -> None:
        self.series: dict[str, Series] = collections.defaultdict(Series)
        self.last: Row = {}
        self._by_rank: Sample[Row] = Sample(_MOST_ROWS_BY_RANK)
        ranks = None
        for row in rows:
            self.last = row
            for name, value in numbers_in(row).items() if "step" in row else ():
                self.series[name].add((row["step"], value))
            if (listed := len(row.get("rank_step_seconds") or ())) or "some_ranks" in row:
                if listed != ranks:  # Only the last world size counts.
                    ranks, self._by_rank = listed, Sample(_MOST_ROWS_BY_RANK)
                self._by_rank.add(row)

    def rank_medians(self) -> dict[int, Point]:
        """The step's and the data's seconds. In a row that does not list a rank, it counts as the median one."""
        rows = [(ranks_in(row), row.get("median_rank", (0, 0))) for row in self._by_rank.items]
        medians = {}
        for rank in sorted({rank for listed, _ in rows for rank in listed}):
            steps, data = zip(*(listed.get(rank, usual) for listed, usual in rows), strict=True)
            medians[rank] = statistics.median(steps), statistics.median(data)
        return medians


def _extremes(points: list[Point]) -> list[Point]:
    return [choose(points, key=lambda point: point[1]) for choose in (min, max)]
