# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`seatrial.profile`: torch.profiler on chosen steps and ranks."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from seatrial.base.console import say
from seatrial.base.files import local_path, write_atomically
from seatrial.distributed.runtime import is_set_up, world

_COMMUNICATION = ("gloo:", "nccl", "rccl", "xccl", "oneccl")
_TOP_OPERATORS = 10


class Profiler:
    def __init__(self, folder: Path, rank: int, steps: Collection[int]) -> None:
        self.summary: str | None = None
        """Set once a trace is written."""
        self._folder, self._rank, self._steps = folder, rank, steps
        self._step = 0
        self._session: Any = None
        self._first = 0

    def step(self, number: int | None = None) -> None:
        """Call as each step begins. Steps count from 1 unless `number` says otherwise."""
        if not self._steps:
            return
        number = self._step + 1 if number is None else number
        if number not in self._steps:
            self.finish()
        elif self._session is None:
            self._session, self._first = torch.profiler.profile(activities=_activities()), number
            self._session.start()
        self._step = number

    def finish(self) -> None:
        session, self._session = self._session, None
        if session is None:
            return
        session.stop()
        stem = f"rank{self._rank}-steps{self._first}-{self._step}"
        self.summary = f"Profile of rank {self._rank}, steps {self._first} to {self._step}: {_summarise(session)}"
        write_atomically(self._folder / f"{stem}.txt", self.summary + "\n")
        session.export_chrome_trace(str(self._folder / f"{stem}.trace.json"))
        say(self.summary)


@contextlib.contextmanager
def profile(
    output_dir: str | Path = "profile",
    *,
    steps: Collection[int] = range(3, 6),
    ranks: Collection[int] | None = (0,),
    enabled: bool = True,
) -> Iterator[Profiler]:
    """Leave a Chrome trace and a summary for `steps` on `ranks` (None: all). Call `.step()` in the loop."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    profiler = Profiler(local_path(output_dir), rank, steps if enabled and (ranks is None or rank in ranks) else ())
    try:
        yield profiler
    finally:
        profiler.finish()


def _activities() -> list[Any]:
    device = world().device if is_set_up() else torch.accelerator.current_accelerator(check_available=True)
    wanted = {"CPU", device.type.upper() if device else "CPU"}
    return [activity for activity in torch.profiler.supported_activities() if activity.name in wanted]


def _summarise(session: Any) -> str:
    events = list(session.events())
    # A collective's call on the host returns at once, so on an accelerator only its kernels count.
    on_device = [event for event in events if event.device_type.name != "CPU"]
    spans = [(event.time_range.start, event.time_range.end) for event in events]
    wall = max((end for _, end in spans), default=1) - min((start for start, _ in spans), default=0)
    talking = covered([(e.time_range.start, e.time_range.end) for e in on_device or events if _communicates(e.name)])
    times = {
        entry.key: (entry.self_device_time_total if on_device else entry.self_cpu_time_total, entry.count)
        for entry in session.key_averages()
    }
    lines = [f"{wall / 1e3:.1f} ms, of which {talking / wall:.0%} in communication (overlap with compute included)"]
    for name, (microseconds, calls) in sorted(times.items(), key=lambda item: -item[1][0])[:_TOP_OPERATORS]:
        lines.append(f"  {microseconds / 1e3:9.2f} ms {calls:6d} calls  {name[:80]}")
    return "\n".join(lines)


def _communicates(name: str) -> bool:
    return name.lower().startswith(_COMMUNICATION)


def covered(spans: list[tuple[float, float]]) -> float:
    """The length of the union of intervals."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
