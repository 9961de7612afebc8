# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Checks that more than one case ends with."""

import collections
import hashlib
from collections.abc import Hashable, Iterable, Sequence

import torch

from seatrial.base.console import some
from seatrial.base.errors import UsageError
from seatrial.distributed.runtime import reduced, world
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
    odd = reduced(dissenters, digest(model.parameters()))
    detail = (
        f"the weights differ on {some(map(world().name, odd))}"
        if odd
        else f"all {world().size} ranks hold the same weights"
    )
    return Check.of("replicas", not odd, detail, (world().hosts[rank] for rank in odd))


def nothing_to_train(saved: str, flag: str) -> UsageError:
    return UsageError(
        f"nothing is left to train: {saved}. To start afresh, move it away or name another path. To go on, raise"
        f" {flag}."
    )
