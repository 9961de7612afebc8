# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Small Python values between all ranks, up a binomial tree to rank 0 and down again.

gloo's all-reduce and all-gather go round a ring, which takes a hop for every rank. Here a value takes log N hops, and a
rank has at most log N neighbours. The tree has connections of its own, so it needs neither a device nor torch's groups.
"""

import collections
import pickle
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from seatrial.distributed.device import CPU

T = TypeVar("T")
R = TypeVar("R")


def parent_of(rank: int) -> int:
    """It has the same number, less the lowest bit that is set."""
    return rank & (rank - 1)


def children_of(rank: int, size: int) -> list[int]:
    """In order. The ranks below each follow on from those below the one before."""
    span = rank - parent_of(rank) if rank else size
    distances = (1 << bit for bit in range((span - 1).bit_length()))
    return [rank + distance for distance in distances if rank + distance < size]


class Tree:
    """Calls on one `topic` must come in the same order on all ranks. Those on different ones may overlap."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.entered: collections.Counter[str] = collections.Counter()
        """Calls so far, by topic."""
        self.gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout) if size > 1 else None
        self._rank, self._children = rank, children_of(rank, size)

    def deal(self, function: Callable[[list[T]], list[R]], value: T, topic: str) -> R:
        """Rank 0 applies `function` to the list of all ranks' values, and each rank gets its item of the result."""
        self.entered[topic] += 1
        tag = tag_of(topic)
        parcels = [pickle.dumps(value)]
        for child in self._children:
            parcels += self._receive(child, tag)
        if self._rank:
            self._send(parcels, parent_of(self._rank), tag)
            parcels = self._receive(parent_of(self._rank), tag)
        else:
            parcels = _packed(function([pickle.loads(each) for each in parcels]))
        for child in reversed(self._children):  # The last has the most ranks below it.
            self._send(parcels[child - self._rank :], child, tag)
            del parcels[child - self._rank :]
        own: R = pickle.loads(parcels[0])
        return own

    def _send(self, parcels: list[bytes], peer: int, tag: int) -> None:
        data = bytearray(pickle.dumps(interned(parcels)))
        self.gloo.send([torch.tensor([len(data)], device=CPU)], peer, tag).wait()
        self.gloo.send([torch.frombuffer(data, dtype=torch.uint8)], peer, tag).wait()

    def _receive(self, peer: int, tag: int) -> list[bytes]:
        size = torch.empty(1, dtype=torch.int64, device=CPU)
        self.gloo.recv([size], peer, tag).wait()
        data = bytearray(int(size))
        self.gloo.recv([torch.frombuffer(data, dtype=torch.uint8)], peer, tag).wait()
        parcels: list[bytes] = pickle.loads(data)
        return parcels


def tag_of(topic: str) -> int:
    return zlib.crc32(topic.encode()) >> 1


def interned(values: list[T]) -> list[T]:
    """With one object for all that are equal. Most ranks say the same, and pickle writes an object only once."""
    distinct = {each: each for each in values}
    return [distinct[each] for each in values]


def _packed(values: list[R]) -> list[bytes]:
    distinct = {id(each): each for each in values}
    parcels = {key: pickle.dumps(each) for key, each in distinct.items()}
    return [parcels[id(each)] for each in values]
