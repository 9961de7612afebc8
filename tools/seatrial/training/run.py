# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""One run of a test case, from joining the job to the verdict."""

import argparse
import contextlib
import gc
import os
import signal
import sys
import threading
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import torch

from seatrial import protocol
from seatrial.base import status
from seatrial.base.console import say, tell
from seatrial.base.errors import Failure, UsageError
from seatrial.base.secrets import redact, redact_all
from seatrial.cluster.ranks import detect_ranks
from seatrial.cluster.schedulers import detect_scheduler, job_id, restarts
from seatrial.cluster.variables import job_context
from seatrial.distributed import runtime
from seatrial.distributed.failures import as_failure, first_failure
from seatrial.distributed.faults import Injector
from seatrial.protocol import Kind
from seatrial.results import folder as folders
from seatrial.results.result import FAIL, INTERRUPTED, PASS, WARN, Check, Result
from seatrial.training.history import History
from seatrial.training.observers import Observers, require_observer_packages
from seatrial.training.profiler import profile
from seatrial.training.stop import StopVote


class Run:
    """`with Run("ddp", args) as run:` ends the process with a verdict, however the block ends."""

    def __init__(self, case: str, args: argparse.Namespace) -> None:
        require_observer_packages(args)
        self.args = args
        self.result = Result(case, config=redact_all(vars(args)))
        self.model: torch.nn.Module | None = None
        """Set this to have MLflow store the model."""
        self.restarts = restarts(os.environ)
        self.follows_interruption = False
        self._rank = detect_ranks(os.environ).rank
        self._folder: Path | None = None
        self._observers: Observers | None = None
        self._ending = threading.Lock()
        self._cleanup = contextlib.ExitStack()
        self._has_stepped = False

    def __enter__(self) -> "Run":
        try:
            self._join()
        except Exception as error:
            self._fail(error)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> NoReturn:
        try:
            if error:
                raise error
            self._finish()
        except KeyboardInterrupt:  # Before the loop, so there is nothing to save.
            self._fail(Failure("stopped by SIGINT", kind=Kind.INTERRUPTED, exit_code=128 + signal.SIGINT))
        except Exception as late_error:
            self._fail(late_error)

    @property
    def restarted(self) -> bool:
        """Whether this start carries on an earlier one, for whichever reason."""
        return bool(self.restarts) or self.follows_interruption

    @property
    def output_dir(self) -> Path:
        assert self._folder is not None
        return self._folder

    def start_training(self, after_step: int, world_sizes: list[int]) -> None:
        """Call just before the loop. `world_sizes` are those at which a retry could resume this run."""
        if self._rank == 0:
            status.report(protocol.CanResumeAt(world_sizes))
            hosts = list(self.world.hosts)
            self._observers = Observers(
                self.result.case,
                self.args,
                self.result.config,
                self.output_dir,
                hosts,
                resumed=after_step > 0 or self.restarted,
            )
            self.history.listeners.append(self._observers.record)
        self.describe(resumed_after_step=after_step)
        self.stop_requested = StopVote()
        gc.freeze()  # What lives now stays, and the collector need not walk it again and again.
        self._watchdog.beat(after_step)
        runtime.barrier()
        self.history.resume(after_step)

    def begin_step(self, step: int) -> None:
        self.faults.arm(step)
        self._watchdog.beat(step)
        self._profiler.step(step)
        with self.history.timing("data"):
            self.faults.drag()
        if not self._has_stepped and self._rank == 0:
            status.report(protocol.TrainingBegan(step))
        self._has_stepped = True

    def say(self, text: str) -> None:
        if self._rank == 0:
            say(redact(text))

    def warn(self, name: str, detail: str) -> None:
        """A warning, now in the log and later in the result."""
        if self._rank == 0:
            tell(f"warning: {redact(detail)}")
        self.check(Check(name, WARN, detail))

    def check(self, check: Check) -> None:
        """Rank 0's checks make the verdict."""
        self.result.checks.append(check)

    def describe(self, **settings: Any) -> None:
        """Record settings that were worked out rather than given."""
        self.result.config |= redact_all(settings)

    def interruption(self, step: int) -> Failure:
        """Raise this after saving, once `stop_requested()` is true."""
        number = self.stop_requested.agreed or signal.SIGTERM
        message = (
            f"stopped by {signal.Signals(number).name} after step {step}. The next start in {self.output_dir} goes on"
            " from there."
        )
        return Failure(message, kind=Kind.INTERRUPTED, exit_code=128 + number, step=step)

    def _join(self) -> None:
        args = self.args
        runtime.setup_torch(args.device, args.timeout)
        self.world, self._watchdog = runtime.world(), runtime.watchdog()
        self._watchdog.on_failure = self._end_with
        self.faults = Injector(args.inject, self.world)
        if args.profile and max(args.profile_ranks or [0]) >= self.world.size:
            raise UsageError(f"--profile_ranks names a rank beyond the job's {self.world.size}")
        self.result.versions, self.result.topology = runtime.describe_world()
        if self._rank == 0:
            self._open_folder()
        self._folder, self.follows_interruption = runtime.from_rank_zero((self._folder, self.follows_interruption))
        torch.manual_seed(args.seed)
        self.history = History(self.output_dir)
        steps = range(args.profile[0], args.profile[1] + 1) if args.profile else ()
        self._profiler = self._cleanup.enter_context(
            profile(self.output_dir / "profile", steps=steps, ranks=args.profile_ranks)
        )
        kind = {"cpu": "CPU", "cuda": "GPU"}.get(self.world.device.type, self.world.device.type.upper())
        self.say(f"Using {self.world.backend.upper()} backend for {kind} training")

    def _open_folder(self) -> None:
        context, result = job_context(os.environ), self.result
        run_id = context.run_id or folders.new_run_id(job_id(os.environ))
        stated = self.args.output_dir or context.output_dir
        folder = Path(stated) if stated else folders.default_folder(result.case, run_id, result.config)
        self.follows_interruption = folders.earlier_verdict(folder) == INTERRUPTED
        folders.set_result_aside(folder)
        folders.update_description(
            folder, case=result.case, config=result.config, versions=result.versions, topology=result.topology
        )
        self._folder = folder
        status.report(protocol.FolderOpened(str(folder.resolve())))

    def _finish(self) -> NoReturn:
        with self._watchdog.busy():
            self._cleanup.close()
            if self.args.profile:
                summary = next(filter(None, runtime.gather(self._profiler.summary)), None)
                detail = summary.splitlines()[0] if summary else "the run never reached the steps that --profile names"
                self.check(Check("profile", PASS if summary else WARN, detail))
            self.result.summary |= self.history.summary()
            self._say_speed()
            if self._rank == 0:
                self._conclude(None)
            verdict = runtime.from_rank_zero(self.result.verdict)
        self._ending.acquire()
        if verdict == FAIL and self._rank == 0:
            failed = [check for check in self.result.checks if check.status == FAIL]
            message = "; ".join(f"{check.name}: {check.detail}" for check in failed)
            status.report(Failure(message, kind=Kind.VERDICT, hosts=self.result.suspects()).event())
        elif self._rank and self.world.local_rank == 0 and detect_scheduler(os.environ, self.world.host).log_per_host:
            say(f"Verdict: {verdict}")  # Each pod has a log of its own.
        sys.exit(int(verdict == FAIL))

    def _say_speed(self) -> None:
        summary = self.result.summary
        speeds = {name: summary[name] for name in ("samples_per_second", "tokens_per_second") if name in summary}
        if speeds:
            rates = ", ".join(f"{value:,.0f} {name.removesuffix('_per_second')}/s" for name, value in speeds.items())
            mfu = f", MFU {summary['mfu']:.1%} of the {summary['mfu_basis']}" if "mfu" in summary else ""
            self.say(f"Speed: {rates}{mfu}")

    def _fail(self, error: Exception) -> NoReturn:
        self._end_with(first_failure(error) if runtime.is_set_up() else as_failure(error))

    def _end_with(self, failure: Failure) -> NoReturn:
        """Runs on the main thread or the watchdog's, whichever comes first."""
        self._ending.acquire()
        voice = status.report_failure(failure, self._rank)
        if failure.is_spoken_by(self._rank):
            self.result.add_failure(failure)
            try:
                if self._folder is None and self._rank == 0 and failure.kind not in (Kind.USAGE, Kind.STORAGE):
                    self._open_folder()
                self._conclude(failure, quiet=voice is status.Voice.LAUNCHER)
            except Failure as unwritten:
                status.print_failure(unwritten)
        if runtime.is_set_up() and failure.is_spoken_by(0):
            self._watchdog.leave_together(20)
        sys.stdout.flush()
        os._exit(failure.exit_code)  # Other threads may be stuck in a collective.

    def _conclude(self, failure: Failure | None, *, quiet: bool = False) -> None:
        usage = failure is not None and failure.kind is Kind.USAGE
        if failure and not quiet and (usage or self._folder is None):
            status.print_failure(failure)
        if self._folder is None:
            return
        if failure:  # On disk first: trackers take time, and the launcher may not wait.
            self.result.write(self._folder)
            status.report(protocol.VerdictWritten(shown=usage))
        if self._observers:
            nonfinite = failure is not None and failure.kind is Kind.NONFINITE
            checks = self._observers.close(self.result.verdict, self.model, hurry=bool(failure), nonfinite=nonfinite)
            self.result.checks += checks
        self.result.write(self._folder)
        if not quiet and not usage:
            self.result.show(self._folder)
            status.report(protocol.VerdictWritten(shown=True))
