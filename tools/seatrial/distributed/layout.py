# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""How the ranks are shared out among replicas, shards, and tensor, context and expert parallelism. Pure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from seatrial.base.console import some
from seatrial.base.errors import UsageError, unknown

STRATEGIES = ("full", "hybrid")


@dataclass(frozen=True)
class Layout:
    """Replicas x shards x tp are all the ranks. Those of `cp` and `ep` hold shards too."""

    replicas: int = 1
    shards: int = 1
    tp: int = 1
    sequence_parallel: bool = False
    cp: int = 1
    ep: int = 1

    @property
    def data_parallel(self) -> int:
        """The ranks, or groups of them, that get different samples."""
        return self.replicas * self.shards // self.cp

    @property
    def entangled(self) -> int:
        """Each so many neighbouring ranks exchange activations, so a wrong number on one shows on all."""
        return math.lcm(self.tp * self.cp, self.ep)

    def __str__(self) -> str:
        return (
            f"replicas {self.replicas} x shards {self.shards} x tp {self.tp}"
            + ", sequence parallel" * self.sequence_parallel
            + f", cp {self.cp}" * (self.cp > 1)
            + f", ep {self.ep}" * (self.ep > 1)
        )


def divisors(number: int) -> list[int]:
    low = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def choose_layout(
    world_size: int,
    ranks_per_host: int,
    *,
    strategy: str = "full",
    shard_size: int | None = None,
    tp: int = 1,
    sequence_parallel: bool = False,
    cp: int = 1,
    ep: int = 1,
    split_by_tp: Mapping[str, int] | None = None,
    split_by_cp: Mapping[str, int] | None = None,
    split_by_ep: Mapping[str, int] | None = None,
) -> Layout:
    """Each `split_by` has the model's sizes, by name, that this parallelism must divide."""
    if strategy not in STRATEGIES:
        raise unknown("sharding strategy", strategy, STRATEGIES)
    _require_divides("tp", tp, "ranks", world_size, split_by_tp)
    if sequence_parallel and tp == 1:
        raise UsageError(
            "--sequence_parallel splits the context among tensor-parallel ranks, so it needs --tp 2 or more"
        )
    holders = world_size // tp
    _require_divides("cp", cp, "ranks" if tp == 1 else "tensor-parallel groups", holders, split_by_cp)
    if strategy == "full" and shard_size not in (None, holders):
        raise UsageError(f"--sharding_strategy full shards over all {holders} ranks. --shard_size is for hybrid.")
    shards = holders if strategy == "full" else shard_size or _hybrid_shards(holders, ranks_per_host // tp, ep)
    if holders % shards:
        raise UsageError(
            f"groups of {shards} shards do not divide {holders} data-parallel ranks. "
            f"These would work: --shard_size {some(divisors(holders), 12)}."
        )
    _require_divides("ep", ep, "shards", shards, split_by_ep)
    return Layout(holders // shards, shards, tp, sequence_parallel, cp, ep)


def _require_divides(flag: str, degree: int, what: str, ranks: int, of_model: Mapping[str, int] | None) -> None:
    sizes = {what: ranks, **(of_model or {})}
    working = [each for each in divisors(ranks) if all(size % each == 0 for size in sizes.values())]
    if degree not in working:
        having = some(f"{size} {name}" for name, size in sizes.items())
        rest = "" if flag == "ep" else " with {} data-parallel ranks"
        options = some((f"--{flag} {each}{rest.format(ranks // each)}" for each in working), 12)
        raise UsageError(f"--{flag} {degree} must divide all of: {having}. These would work: {options}.")


def _hybrid_shards(holders: int, on_a_host: int, ep: int) -> int:
    """Shards stay inside a host, unless its experts do not. A lone host is split, to have replicas to test."""
    shards = max(1, on_a_host) if on_a_host < holders else [1, *divisors(holders)][-2]
    return ep if shards % ep and holders % ep == 0 else shards


def split_batch(global_batch: int, data_parallel: int, largest_micro_batch: int) -> tuple[int, int]:
    """The micro-batch size and the accumulation steps that reach `global_batch`."""
    if global_batch % data_parallel:
        raise UsageError(
            f"the global batch of {global_batch} cannot be shared by {data_parallel} data-parallel ranks. "
            f"These numbers of them would work: {some(divisors(global_batch), 16)}. Or set --global_batch_size."
        )
    share = global_batch // data_parallel
    micro_batch = max(size for size in divisors(share) if size <= largest_micro_batch)
    return micro_batch, share // micro_batch
