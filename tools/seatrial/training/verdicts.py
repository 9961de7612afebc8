# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Checks that more than one case ends with."""

import collections
import hashlib
import math
from collections.abc import Hashable, Iterable, Sequence

import torch

from seatrial.base.console import some
from seatrial.base.errors import Failure, UsageError
from seatrial.distributed.runtime import gather, world
from seatrial.protocol import Kind
from seatrial.results.result import Check


def digest(tensors: Iterable[torch.Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def dissenters(values: Sequence[Hashable]) -> list[int]:
    """The positions that differ from the majority; all of them where there is none."""
    common, count = collections.Counter(values).most_common(1)[0]
    return [index for index, value in enumerate(values) if value != common or 2 * count <= len(values)]


def replicas_agree(model: torch.nn.Module) -> Check:
    odd = dissenters(gather(digest(model.parameters())))
    detail = (
        f"the weights differ on {some(map(world().name, odd))}"
        if odd
        else f"all {world().size} ranks hold the same weights"
    )
    return Check.of("replicas", not odd, detail, (world().hosts[rank] for rank in odd))


def require_finite(losses: Sequence[float], first_step: int) -> None:
    """Stop all ranks if a loss on any of them is not finite, naming the step and where it began."""
    bad_steps = (step for step, loss in enumerate(losses, first_step) if not math.isfinite(loss))
    stop_if_nonfinite("the loss", next(bad_steps, None))


def stop_if_nonfinite(what: str, own_step: int | None) -> None:
    """A collective. `own_step` is the first at which this rank's `what` was not finite, if there is one."""
    steps = gather(own_step)
    if found := [step for step in steps if step is not None]:
        raise nonfinite(what, min(found), [rank for rank, step in enumerate(steps) if step == min(found)])


def nonfinite(what: str, step: int, ranks: list[int], entangled: int = 1) -> Failure:
    """Each `entangled` neighbouring ranks compute on one another's numbers."""
    # On all ranks at once, it is the training that diverged and no host that failed.
    local = 0 < len(ranks) < world().size
    where = f" on {some(map(world().name, ranks))}" if local else ""
    firsts = (rank - rank % entangled for rank in ranks)
    began_there = all(len(set(world().hosts[first : first + entangled])) == 1 for first in firsts)
    hosts = [world().hosts[rank] for rank in ranks] if local and began_there else []
    return Failure(f"{what} is NaN or infinite at step {step}{where}", kind=Kind.NONFINITE, hosts=hosts, step=step)


def nothing_to_train(saved: str, flag: str) -> UsageError:
    return UsageError(
        f"nothing is left to train: {saved}. To start afresh, move it away or name another path. To go on, raise"
        f" {flag}."
    )
