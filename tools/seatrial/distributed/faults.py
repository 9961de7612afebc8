# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`--inject`: faults planted on purpose, to prove that they are caught."""

import os
import signal
import time

import torch

from seatrial.base.console import tell
from seatrial.base.errors import UsageError
from seatrial.cluster.schedulers import restarts
from seatrial.distributed.runtime import World
from seatrial.spec.fault import Fault

SLOW_SECONDS = 0.25
_CORRUPTION = 1.25


class Injector:
    """Fires in a job's first attempt only, so that a retry can show recovery."""

    def __init__(self, fault: Fault | None, world: World) -> None:
        fault = None if restarts(os.environ) else fault
        if fault and fault.rank >= world.size:
            raise UsageError(f"--inject names rank {fault.rank}, but the job has only ranks 0 to {world.size - 1}")
        aimed = fault and (world.host == world.hosts[fault.rank] if fault.kind == "node" else world.rank == fault.rank)
        self._fault = fault if aimed else None
        self._active: str | None = None
        self._rank = world.rank
        self.unplanted = self._fault
        """This rank's fault, until it has struck."""

    def arm(self, step: int) -> None:
        """Call at the start of each step. `slow` and `corrupt` last; the other kinds strike once."""
        if (fault := self._fault) is None:
            return
        lasts = fault.kind in ("slow", "corrupt")
        self._active = fault.kind if step == fault.step or (lasts and step > fault.step) else None
        if self._active not in (None, "nan"):
            self.unplanted = None
        if step == fault.step:
            tell(f"injecting {fault.kind} on rank {self._rank} at step {step}")
        if self._active in ("kill", "node"):
            os.kill(os.getpid(), signal.SIGKILL)
        while self._active == "hang":
            time.sleep(1)

    @property
    def drags(self) -> bool:
        return self._active == "slow"

    def drag(self, seconds: float = SLOW_SECONDS) -> None:
        if self.drags:
            time.sleep(seconds)

    def tamper(self, values: torch.Tensor, corruption: float = _CORRUPTION) -> torch.Tensor:
        if self._active in ("nan", "corrupt"):
            self.unplanted = None
            return values * (corruption if self._active == "corrupt" else float("nan"))
        return values

    def tamper_with_gradient(self, model: torch.nn.Module) -> None:
        """For a rank that computes no loss."""
        if self._active and (gradient := next(model.parameters()).grad) is not None:
            gradient.copy_(self.tamper(gradient))
