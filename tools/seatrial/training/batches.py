# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`run.batches`: a loader without end, which goes on after a resume with the batch that was next."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from seatrial.base.console import progress
from seatrial.base.errors import UsageError
from seatrial.distributed.runtime import reduced, watchdog, world
from seatrial.training.history import History
from seatrial.training.randomness import random_state, set_random_state
from seatrial.training.reading import watched_reading

Batch = TypeVar("Batch")


class Batches(Generic[Batch]):
    """A loader with a `state_dict` keeps its own place. Any other is replayed from the start of its epoch, with the
    random state of that moment: only that gives the same shuffle, and the same random state in its workers.
    """

    def __init__(self, loader: Iterable[Batch], history: History) -> None:
        if isinstance(loader, Iterator):
            raise UsageError(
                f"run.batches needs a loader that can start again, and a {type(loader).__name__} is used up in one"
                " pass. Give it a DataLoader, a list, or another object with __iter__."
            )
        self.epoch = 0
        """That of the latest batch, from 0."""
        self.loader: Any = loader
        self._history = history
        self._iterator: Iterator[Batch] | None = None
        self._taken = 0
        self._epoch_began: dict[str, Any] | None = None
        self._is_resumed = False

    def __iter__(self) -> "Batches[Batch]":
        return self

    def __next__(self) -> Batch:
        # Some loaders look for their place only when they are asked for a batch.
        is_first, self._is_resumed = self._is_resumed, False
        with self._history.timing("data"), watched_reading() if is_first else contextlib.nullcontext():
            while True:
                self._iterator = self._open_epoch() if self._iterator is None else self._iterator
                try:
                    batch = next(self._iterator)
                except StopIteration:
                    self._close_epoch()
                else:
                    self._taken += 1
                    return batch

    def samples(self) -> list[int | None]:
        """A collective: how many the ranks' data sets have, where they tell."""
        try:
            own = len(getattr(self.loader, "dataset", self.loader))
        except (TypeError, NotImplementedError):
            own = None
        return list(reduced(dict.fromkeys, own))

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self.epoch, "samples": self._taken * self._samples_a_step(), "began": self._epoch_began}
        return place | ({"loader": self.loader.state_dict()} if hasattr(self.loader, "state_dict") else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._taken, self._iterator = state["epoch"], state["samples"] // self._samples_a_step(), None
        if state["began"] is None:
            return
        now = random_state()
        with watched_reading():
            if "loader" in state:
                self.loader.load_state_dict(state["loader"])
                self._iterator, self._is_resumed = self._open_epoch(), True
            else:
                self._replay(state["began"])
        set_random_state(now)

    def _replay(self, began: dict[str, Any]) -> None:
        if self.epoch and getattr(self.loader, "persistent_workers", False):
            iter(self.loader)  # Starting the workers draws a seed, which only the first epoch did.
        set_random_state(began["random"])
        for generator, state in zip(self._generators(), began["generators"], strict=False):
            generator.set_state(state)
        self._iterator = self._open_epoch()
        with progress("finding the loader's place", self._taken, shown=not world().rank) as advance:
            for _ in itertools.islice(self._iterator, self._taken):
                watchdog().advance()
                advance(1)

    def _open_epoch(self) -> Iterator[Batch]:
        for part in self._parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        self._epoch_began = {"random": random_state(), "generators": [each.get_state() for each in self._generators()]}
        iterator: Iterator[Batch] = iter(self.loader)
        return iterator

    def _close_epoch(self) -> None:
        if not self._taken:
            raise UsageError(f"the loader gave no batch in epoch {self.epoch} on {world().name(world().rank)}")
        self.epoch, self._taken, self._iterator = self.epoch + 1, 0, None

    def _parts(self) -> list[Any]:
        """Whatever may decide the order of the samples."""
        batch_sampler, sampler, dataset = (
            getattr(self.loader, name, None) for name in ("batch_sampler", "sampler", "dataset")
        )
        return [self.loader, batch_sampler, getattr(batch_sampler, "sampler", None), sampler, dataset]

    def _generators(self) -> list[torch.Generator]:
        generators = (getattr(part, "generator", None) for part in self._parts())
        return [generator for generator in generators if isinstance(generator, torch.Generator)]

    def _samples_a_step(self) -> int:
        """Over all ranks that share the data. The place is kept in samples, which another world size can use."""
        return self._stated("batch_size") * self._stated("num_replicas")

    def _stated(self, name: str) -> int:
        values = (getattr(part, name, None) for part in self._parts())
        return next((value for value in values if isinstance(value, int) and value > 0), 1)
