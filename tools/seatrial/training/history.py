# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Metrics across ranks, appended to `metrics.jsonl` as training goes."""

import collections
import contextlib
import reprlib
import resource
import statistics
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from seatrial.base.errors import UsageError
from seatrial.distributed import device as devices
from seatrial.distributed.runtime import cpu_group, get_rank, is_set_up, world
from seatrial.results import metrics as metrics_file
from seatrial.results.metrics import Row
from seatrial.training.metrics_writer import MetricsWriter
from seatrial.training.peak import peak_flops
from seatrial.training.vitals import NAMES as VITALS
from seatrial.training.vitals import Vitals

_PHASES = ("data", "checkpoint", "evaluation")
_WORK = ("samples", "tokens", "flops")
_SUMMARISED = ("samples_per_second", "tokens_per_second", "mfu", "step_seconds")


@dataclass
class _Given:
    """What a step has been given so far. The values are those that no row has yet."""

    step: int | None
    names: set[str] = field(default_factory=set)
    metrics: dict[str, Any] = field(default_factory=dict)
    labels: Row = field(default_factory=dict)

    def take(self, names: Container[str]) -> tuple[dict[str, float], Row]:
        """Only now are they read from the device."""
        metrics = {name: self.metrics.pop(name) for name in list(self.metrics) if name in names}
        labels = {name: self.labels.pop(name) for name in list(self.labels) if name in names}
        values = {name: float(torch.as_tensor(value, dtype=torch.float64).mean()) for name, value in metrics.items()}
        return values, {name: value.tolist() if torch.is_tensor(value) else value for name, value in labels.items()}


class History:
    """Call `update` on every rank, with the same names. Rank 0 writes `output_dir/metrics.jsonl`.

    Steps that `log_every` does not divide are passed over without touching their tensors, unless they have a name that
    the step before lacked: what comes only now and then might never meet a logged step.
    """

    def __init__(self, output_dir: str | Path = ".", *, log_every: int = 1, peak_tflops: float | None = None) -> None:
        if log_every < 1:
            raise ValueError(f"log_every must be at least 1, got {log_every}")
        self.path = Path(output_dir) / "metrics.jsonl"
        self.log_every = log_every
        self.listeners: list[Callable[[Row], None]] = []
        self.vitals: Vitals | None = None
        """Set on all ranks, it is read at each logged step."""
        self._file = MetricsWriter(self.path)
        self._is_rewound = False
        self._device = world().device if is_set_up() else devices.CPU
        self._recent: collections.deque[Row] = collections.deque(maxlen=1000)
        self._stated_peak = peak_tflops
        self._peak: tuple[float, str] | None = None
        self._flops_per_token = 0.0
        self._last_step: int | None = None
        """Where the interval began: at a logged step, or at a resume."""
        self._logged_step: int | None = None
        self._given, self._given_before = _Given(None), _Given(None)
        self._written_names: set[str] = set()
        self._row: Row = {}
        self._start_interval()

    @property
    def write_error(self) -> str | None:
        """Why rows are missing from the file, if any are."""
        return self._file.error

    @property
    def latest_step(self) -> int | None:
        """The last that was given anything."""
        return self._given.step

    def resume(self, step: int) -> None:
        """Training goes on after `step`. Later rows move to `metrics.replaced.jsonl`, and the clock restarts."""
        self.rewind(step)
        self.restart_clock(step)

    def rewind(self, step: int) -> None:
        self._is_rewound, self._row = True, self._file.rewind(step) if self._writes else {}
        self._given, self._given_before = _Given(None), _Given(None)

    def restart_clock(self, step: int) -> None:
        self._last_step = step
        self._start_interval()

    def measure_mfu(self, dtype: torch.dtype) -> None:
        """Report the counted FLOPs as a share of the device's peak in `dtype`."""
        stated = self._stated_peak
        self._peak = (
            (stated * 1e12, f"stated peak of {stated:g} TFLOP/s a rank") if stated else peak_flops(self._device, dtype)
        )

    def count(self, *, samples: float = 0, tokens: float = 0, flops: float = 0) -> None:
        """Add work that this rank did, for the throughput figures."""
        for name, amount in zip(_WORK, (samples, tokens, flops), strict=True):
            self._totals[name] += amount

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Book time as "data", "checkpoint" or "evaluation". The rest is compute."""
        if phase not in _PHASES:
            raise ValueError(f"phase must be one of {_PHASES}, got {phase!r}")
        began = time.perf_counter()
        try:
            yield
        finally:
            self._totals[phase] += time.perf_counter() - began

    def update(
        self,
        metrics: Mapping[str, float | torch.Tensor],
        step: int | None = None,
        *,
        force: bool = False,
        **labels: Any,
    ) -> Row | None:
        """Returns the row on logged steps: each metric's mean, `_min` and `_max` over the ranks.

        `labels` are the same on all ranks, and stored as they are. A second call at one step adds to its row.
        Without `step`, each call is the next step.
        """
        if step is None:
            step = (self._given.step if self._given.step is not None else self._last_step or 0) + 1
        return self.record(metrics, step, labels, force=force)

    def record(self, metrics: Mapping[str, Any], step: int, labels: Mapping[str, Any], *, force: bool) -> Row | None:
        """`update`, for labels of any name."""
        numbers = {name: _as_number(name, value) for name, value in metrics.items()}
        if self._given.step != step:
            self._begin_step(step)
        given, before = self._given, self._given_before
        given.names |= {*metrics, *labels}
        given.metrics |= numbers
        given.labels |= {name: _detached(value) for name, value in labels.items()}
        if before.step is None:  # Of the first step, nobody can tell yet.
            is_occasional = self._last_step is not None and step > self._last_step + 1
        else:
            is_occasional = before.step != step - 1 or not given.names <= before.names
        if step % self.log_every and not force and step != self._logged_step and not is_occasional:
            return None
        return self._log()

    def flush(self) -> None:
        """A collective, when the steps are over: the last one is logged too."""
        self._log_what_has_ended()
        if self._given.metrics or self._given.labels:
            self._log()

    def finalize(self, outdir: str | Path | None = None, run_name: str | None = None) -> dict[str, Any]:
        """Plot the logged steps in the terminal and in `outdir/report.html`, and return their summary.

        It is no collective, so rank 0 may call it alone.
        """
        if self._writes:
            from seatrial.results.report.of_script import report_metrics  # matplotlib takes a second to import.

            report_metrics(self.path, Path(outdir or self.path.parent), run_name)
        return self.summary()

    def summary(self) -> dict[str, Any]:
        """Medians of the latest rows, without the first, which pays for warming up."""
        rows = list(self._recent)[1:] or list(self._recent)
        if not rows:
            return {}
        names = [name for name in _SUMMARISED if all(name in row for row in rows)]
        summary: dict[str, Any] = {name: statistics.median(row[name] for row in rows) for name in names}
        basis = {"mfu_basis": self._peak[1]} if self._peak and "mfu" in summary else {}
        work = {"flops_per_token": self._flops_per_token} if self._flops_per_token else {}
        return summary | basis | work | {"peak_memory_bytes": rows[-1]["peak_memory_bytes"]}

    @property
    def _writes(self) -> bool:
        return not (dist.is_initialized() or is_set_up()) or get_rank() == 0

    def _begin_step(self, step: int) -> None:
        self._log_what_has_ended()
        if not self._is_rewound or step < max(self._last_step or 0, self._given.step or 0):
            self.rewind(step - 1)
            self._last_step = self._logged_step = None
        self._given_before, self._given = self._given, _Given(step)
        self._updates += 1

    def _log(self) -> Row:
        step = self._logged_step = self._given.step
        assert step is not None
        self._written_names |= self._given.names
        make_row = self._add_to_row if step == self._last_step else self._begin_row
        added = make_row(step, *self._given.take(self._given.names))
        self._publish(self._row, added)
        return self._row

    def _log_what_has_ended(self) -> None:
        """A name that came with the first steps may end before any is logged. Its last value gets a row."""
        before = self._given_before
        if ended := before.names - self._given.names - self._written_names:
            self._written_names |= ended
            values, labels = before.take(ended)
            row = {"step": before.step, **labels, **_spread_across_ranks(values), "time": time.time()}
            self._publish(row, row)

    def _publish(self, row: Row, added: Row) -> None:
        if self._writes:
            self._file.write(row)
            for listener in self.listeners:
                listener(added)

    def _begin_row(self, step: int, values: dict[str, float], labels: Row) -> Row:
        devices.synchronize(self._device)
        seconds = time.perf_counter() - self._began - self._totals["evaluation"]
        own = [*values.values(), seconds, self._peak_memory(), *self._totals.values()]
        vitals = self.vitals.read() if self.vitals else []
        steps = step - self._last_step if self._last_step is not None and step > self._last_step else self._updates
        self._last_step = step
        self._start_interval()

        columns, of_vitals = _across_ranks(own + vitals).T.split([len(own), len(vitals)])
        if self.vitals:
            self.vitals.by_rank = dict(zip(VITALS, of_vitals.tolist(), strict=True))
        timings = dict(zip(("seconds", "memory", *self._totals), columns[len(values) :], strict=True))
        self._row = row = {"step": step, **labels} | _spread(values, columns) | self._speed(timings, steps)
        self._recent.append({name: row[name] for name in (*_SUMMARISED, "peak_memory_bytes") if name in row})
        return row

    def _add_to_row(self, step: int, values: dict[str, float], labels: Row) -> Row:
        """The row keeps its speeds, and the clock runs on. Returns what is new in it."""
        added = {"step": step, **labels, **_spread_across_ranks(values), "time": self._row.get("time", time.time())}
        self._row = self._row | added
        return added

    def _start_interval(self) -> None:
        self._totals = dict.fromkeys((*_PHASES, *_WORK), 0.0)
        self._updates = 0
        self._began = time.perf_counter()

    def _speed(self, ranks: dict[str, torch.Tensor], steps: int) -> Row:
        seconds = ranks["seconds"].max().item()
        data, checkpoint = (ranks[phase].mean().item() for phase in ("data", "checkpoint"))
        row: Row = {f"{name}_per_second": ranks[name].sum().item() / seconds for name in _WORK[:2] if ranks[name].any()}
        if ranks["tokens"].any():
            self._flops_per_token = (ranks["flops"].sum() / ranks["tokens"].sum()).item()
        if self._peak and ranks["flops"].any():
            row["mfu"] = ranks["flops"].mean().item() / seconds / self._peak[0]
        return row | {
            "step_seconds": seconds / steps,
            "data_seconds": data / steps,
            "compute_seconds": (seconds - data - checkpoint) / steps,
            "checkpoint_seconds": checkpoint / steps,
            **metrics_file.by_rank(*((ranks[name] / steps).round(decimals=6).tolist() for name in ("seconds", "data"))),
            "peak_memory_bytes": int(ranks["memory"].max()),
            "time": time.time(),
        }

    def _peak_memory(self) -> int:
        if self._device != devices.CPU:
            return torch.accelerator.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _as_number(name: str, value: Any) -> Any:
    """Refuses at once, on a step that is not logged too."""
    if isinstance(value, int | float | torch.Tensor):
        return _detached(value)
    try:
        return torch.as_tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"the metric {name!r} is {reprlib.repr(value)}, which is no number or tensor. Log it as a label, which is"
            " stored as it is."
        ) from None


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _spread(names: Iterable[str], columns: torch.Tensor) -> Row:
    row: Row = {}
    for name, column in zip(names, columns, strict=False):
        row |= {name: column.mean().item(), f"{name}_min": column.min().item(), f"{name}_max": column.max().item()}
    return row


def _spread_across_ranks(values: dict[str, float]) -> Row:
    return _spread(values, _across_ranks(list(values.values())).T) if values else {}


def _across_ranks(values: list[float]) -> torch.Tensor:
    own = torch.tensor(values, dtype=torch.float64, device=devices.CPU)
    if not dist.is_initialized():
        return own[None]
    if (
        cpu_group() is None and "cpu" not in dist.get_backend_config()
    ):  # A group that the user made, for the accelerator alone.
        own = own.to(torch.accelerator.current_accelerator())
    rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, own, cpu_group())
    return torch.stack(rows).cpu()
