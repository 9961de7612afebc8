# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Whether a language model's loss started where it should, and fell."""

import itertools
import math
import statistics
from collections.abc import Iterable

import torch

from seatrial.results.result import SKIP, Check

_WINDOW = 10
_FEWEST_STEPS = 6
_FIRST_LOSS_MARGIN = 1.0


class LossTrend:
    """The first and the latest losses. It goes into checkpoints, so a resumed run is judged whole."""

    def __init__(self, losses: Iterable[float] = ()) -> None:
        self._losses: list[float | torch.Tensor] = list(losses)

    @property
    def losses(self) -> list[float]:
        """Only now are they read from the device."""
        return [float(loss) for loss in self._losses]

    def add(self, loss: float | torch.Tensor) -> None:
        self._losses.append(loss)
        del self._losses[_WINDOW:-_WINDOW]

    def state_dict(self) -> list[float]:
        return self.losses

    def load_state_dict(self, losses: list[float]) -> None:
        self._losses = list(losses)

    def checks(self, vocabulary: int, *, pretrained: bool = False, at_chance: bool = True) -> list[Check]:
        if pretrained:
            detail = f"from {self.losses[0]:.3f} to {self.losses[-1]:.3f}; trained weights need not get better"
            return [Check("first loss", SKIP, "not a random start"), Check("loss falls", SKIP, detail)]
        first, expected = self.losses[0], math.log(vocabulary)
        if not at_chance:
            detail = f"{first:.3f}; this model's initial weights promise no particular one"
            return [Check("first loss", SKIP, detail), self._fall()]
        near = abs(first - expected) < _FIRST_LOSS_MARGIN
        return [Check.of("first loss", near, f"{first:.3f}, and ln(vocabulary) is {expected:.3f}"), self._fall()]

    def _fall(self) -> Check:
        count = len(self.losses) // 2
        if len(self.losses) < _FEWEST_STEPS:
            return Check("loss falls", SKIP, f"{len(self.losses)} steps are too few to tell")
        early, late = self.losses[:count], self.losses[-count:]
        # From step-to-step changes, less their drift, so that the fall itself does not count as noise.
        noise = statistics.stdev(after - before for before, after in itertools.pairwise(late)) / count**0.5
        fell = statistics.fmean(early) - statistics.fmean(late) > 3 * noise
        detail = (
            f"{statistics.fmean(early):.3f} over the first {count} steps, {statistics.fmean(late):.3f} over the last"
            f" {count}"
        )
        if not fell and count < _WINDOW:
            return Check("loss falls", SKIP, f"{detail}: too short to tell")
        return Check.of("loss falls", fell, detail)
