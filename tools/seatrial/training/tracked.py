# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What `run.track` was given, and its checkpoints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from seatrial.base.errors import UsageError
from seatrial.base.identity import another_run
from seatrial.distributed.fsdp import local_part
from seatrial.results.result import Check
from seatrial.training import extras
from seatrial.training.checkpointer import Checkpointer
from seatrial.training.lifecycle import Lifecycle
from seatrial.training.provenance import PROVENANCE
from seatrial.training.randomness import random_state, set_random_state
from seatrial.training.resumption import load_newest
from seatrial.training.weights import Weights

_RANDOM, _THAWED = "seatrial.random", "seatrial.thawed"


class Tracked:
    """Models and optimizers are saved once for all ranks, and load at any layout. Each rank saves the rest itself."""

    def __init__(self, run: Lifecycle) -> None:
        self.step = 0
        """The step of the checkpoint that was loaded."""
        self._run = run
        self._models: dict[str, nn.Module] = {}
        self._optimizers: dict[str, Optimizer] = {}
        self._others: dict[str, Any] = {}
        self._checkpointer: Checkpointer | None = None
        self._saved: dict[str, Any] = {}
        self._trainable_at_first: dict[str, list[bool]] = {}

    @property
    def is_open(self) -> bool:
        return self._checkpointer is not None

    @property
    def last(self) -> Path | None:
        return self._checkpointer.last if self._checkpointer else None

    def add(self, things: Mapping[str, Any]) -> None:
        for name in things:
            if name in ("step", *self._models, *self._optimizers, *self._others):
                raise UsageError(f"run.track: the name {name} is taken. Choose another.")
        models = {name: thing for name, thing in things.items() if isinstance(thing, nn.Module)}
        optimizers = {name: thing for name, thing in things.items() if isinstance(thing, Optimizer)}
        if self.is_open and (late := [*models, *optimizers]):
            raise UsageError(f"run.track: {late[0]} must be tracked before run.resume and run.steps, which load it")
        self._models |= models
        self._optimizers |= optimizers
        self._trainable_at_first |= {name: _trainable(model) for name, model in models.items()}
        for name, thing in things.items():
            if name in models or name in optimizers:
                self._try_weights(name)
            else:
                self._add_other(name, thing)
            if not self.is_open and name not in models:
                self._run.provenance.note_set_up(name, thing)

    def open(
        self, folder: Path, source: str | Path | None, keep: int, identity: dict[str, Any] | None, keep_settings: bool
    ) -> dict[str, Any]:
        """Load the checkpoint to go on from, if there is one. Returns what it holds besides the weights."""
        self._run.claim(folder)
        self._run.identify(**identity or {})
        self._checkpointer = Checkpointer(
            folder,
            self._models,
            self._optimizers,
            keep=keep,
            identity=self._run.provenance.identity,
            warn=lambda text: self._run.warn("checkpoint folder", text),
        )
        self._run.claim(folder, is_own_copy=self._checkpointer.tends_folder)
        settings = [[_settings_of(group) for group in each.param_groups] for each in self._optimizers.values()]
        self._saved = load_newest(self._run, self._checkpointer, source)
        for optimizer, groups in zip(self._optimizers.values(), settings, strict=True) if keep_settings else ():
            for group, own in zip(optimizer.param_groups, groups, strict=True):
                group.update(own)
        self.step = self._saved.get("step", 0)
        if dropped := sorted(set(self._checkpointer.parts) - {*self._models, *self._optimizers}):
            raise another_run(self._place, [f"{name}, which this run does not track" for name in dropped])
        for name in self._others:
            self._restore(name)
        for name, changes in self._saved.get(_THAWED, {}).items():
            parameters = list(self._models[name].parameters())
            for index, is_trainable in changes:
                parameters[index].requires_grad_(is_trainable)
        if self._saved:
            self._run.provenance.continue_from(self._saved.get(PROVENANCE, {}), self._place)
        return {name: value for name, value in self._saved.items() if not name.startswith("seatrial.")}

    def restore_randomness(self) -> None:
        """Apart from the rest, because the script may draw numbers between loading and its first step."""
        saved = self._saved.pop(_RANDOM, None)
        # A rank that the saved run did not have keeps its own, or it would draw what another rank draws.
        if saved and saved["rank"] == self._run.world.rank:
            set_random_state(saved)

    def save(self, step: int) -> None:
        assert self._checkpointer is not None
        states = {name: thing.state_dict() for name, thing in self._others.items()}
        # A script may track some state only for a later loop, and it must last until then.
        waiting = {name: state for name, state in self._saved.items() if name not in (*states, "step")}
        own = {
            _RANDOM: random_state() | {"rank": self._run.world.rank},
            _THAWED: {name: self._thawed(name) for name in self._models},
            PROVENANCE: self._run.provenance.record(),
        }
        self._checkpointer.save(step, waiting | states | own)

    def weights(self) -> list[torch.Tensor]:
        return [
            local_part(each) for model in self._models.values() for each in model.parameters() if each.requires_grad
        ]

    def keep(self, name: str, step: int) -> None:
        assert self._checkpointer is not None
        self._checkpointer.kept[name] = step

    def wait(self) -> None:
        if self._checkpointer:
            self._checkpointer.wait()

    def finish_alone(self, seconds: float) -> bool:
        return self._checkpointer is None or self._checkpointer.finish_alone(seconds)

    def verify(self, step: int) -> Check:
        assert self._checkpointer is not None
        return self._checkpointer.verify(step)

    def _try_weights(self, name: str) -> None:
        optimizers = {name: self._optimizers[name]} if name in self._optimizers else {}
        try:
            state = Weights(self._models if optimizers else {name: self._models[name]}, optimizers).to_save()[name]
        except (RuntimeError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(f"run.track: {name} cannot be saved by torch.distributed.checkpoint: {cause}") from None
        extras.pack([value for value in state.values() if not torch.is_tensor(value)], f"run.track: {name}")

    def _add_other(self, name: str, thing: Any) -> None:
        extras.require_trackable(name, thing)
        self._others[name] = thing
        self._restore(name)

    def _restore(self, name: str) -> None:
        if name in self._saved:
            self._others[name].load_state_dict(self._saved[name])
        elif self._saved and not self._run.has_begun:
            if _RANDOM in self._saved:
                raise another_run(self._place, [f"no {name}"], "State that is new may be tracked inside the loop.")
            self._run.warn("checkpoint state", f"{self.last} was saved without a run, so {name} starts afresh")

    def _thawed(self, name: str) -> list[list[int]]:
        """The parameters that the script has thawed or frozen as it went, by position."""
        pairs = zip(self._trainable_at_first[name], _trainable(self._models[name]), strict=False)
        return [[index, now] for index, (at_first, now) in enumerate(pairs) if now != at_first]

    @property
    def _place(self) -> str:
        return f"the checkpoint {self.last}"


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "lr")}


def _trainable(model: nn.Module) -> list[bool]:
    return [parameter.requires_grad for parameter in model.parameters()]
