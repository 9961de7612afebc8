# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Numbers that must be finite, and are read later: reading one at once would stall the device."""

import torch
import torch.distributed as dist

from seatrial.base.console import some
from seatrial.base.errors import Failure
from seatrial.distributed.device import CPU
from seatrial.distributed.runtime import cpu_group, gather, world
from seatrial.protocol import Kind

LOSS = "the loss"


class Unread:
    def __init__(self) -> None:
        self._values: list[tuple[int, str, torch.Tensor]] = []

    def add(self, what: str, step: int, value: torch.Tensor | float) -> None:
        self._values.append((step, what, torch.as_tensor(value).detach().clone()))

    def check(self, entangled: int) -> None:
        """A collective. A NaN spreads to all ranks, so only the first one tells where it began."""
        values, self._values = self._values, []
        if not values:
            return
        # Within a step, the loss comes before all that follows from it.
        own = min(
            ((step, what != LOSS, what) for step, what, value in values if not value.isfinite().all()), default=None
        )
        any_bad = torch.tensor([own is not None], dtype=torch.int32, device=CPU)
        dist.all_reduce(any_bad, group=cpu_group())
        if any_bad.item():
            firsts = gather(own)
            step, _, what = first = min(filter(None, firsts))
            raise _nonfinite(what, step, [rank for rank, each in enumerate(firsts) if each == first], entangled)


def _nonfinite(what: str, step: int, ranks: list[int], entangled: int) -> Failure:
    """Each `entangled` neighbouring ranks compute on one another's numbers."""
    # On all ranks at once, it is the training that diverged and no host that failed.
    local = 0 < len(ranks) < world().size
    where = f" on {some(map(world().name, ranks))}" if local else ""
    firsts = (rank - rank % entangled for rank in ranks)
    began_there = all(len(set(world().hosts[first : first + entangled])) == 1 for first in firsts)
    hosts = [world().hosts[rank] for rank in ranks] if local and began_there else []
    return Failure(f"{what} is NaN or infinite at step {step}{where}", kind=Kind.NONFINITE, hosts=hosts, step=step)
