# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`--keep_best`: the checkpoint with the lowest validation loss is never rotated away."""

import math

from seatrial.training.loop import Run


class Best:
    """The lowest validation loss so far. Track it, so that a resumed run does not take a worse one for the best."""

    def __init__(self, run: Run) -> None:
        self._run, self._loss, self._step = run, math.inf, 0

    def consider(self, loss: float) -> None:
        """Call on all ranks, in the step that has this validation loss."""
        if loss < self._loss:
            self.load_state_dict([loss, self._run.step])
            self._run.save(keep_as="best")

    def state_dict(self) -> list[float] | None:
        return [self._loss, self._step] if self._step else None

    def load_state_dict(self, saved: list[float] | None) -> None:
        if saved:
            self._loss, self._step = saved[0], int(saved[1])
            self._run.summarise(best_validation_loss=self._loss, best_step=self._step)
