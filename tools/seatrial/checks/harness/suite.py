# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`seatrial test`: launches the checks, and launches the rest again when one takes the job down."""

import argparse
import importlib
import json
import sys
import time
from dataclasses import replace
from pathlib import Path

from seatrial.base.console import say, tell
from seatrial.base.errors import Failure
from seatrial.checks.harness.catalog import Entry
from seatrial.launch import recovery
from seatrial.launch.session import Session, Task
from seatrial.protocol import Checked, Event, JobContext
from seatrial.results.result import FAIL, SKIP, Check, Result, severity


class Suite:
    def __init__(self, session: Session, args: argparse.Namespace, folder: Path) -> None:
        self.result = Result("test", config=dict(vars(args)))
        self.stopped_by: Failure | None = None
        self._session, self._placement, self._args, self._folder = session, session.placement, args, folder
        self._checks: dict[str, Check] = {}
        self._rounds: dict[str, int] = {}
        self._in_hand: str | None = None
        self._end = time.monotonic() + args.duration

    def print_line(self, entries: list[Entry]) -> None:
        say(str(self._session.line(self._task([entry.name for entry in entries if not entry.on_launcher], 0))))

    def run(self, entries: list[Entry]) -> Result:
        self._run_on_ranks([entry.name for entry in entries if not entry.on_launcher])
        for entry in entries:
            if entry.on_launcher and not self.stopped_by:
                self._hear(Checked({"started": entry.name}))
                for check in importlib.import_module(f"seatrial.checks.{entry.name}").run(
                    self._args, self._placement, self._folder
                ):
                    self._keep(check)
                self._rounds[entry.name] = 1
            if entry.name not in self._rounds:
                self._keep(
                    Check(
                        entry.name,
                        SKIP,
                        "not run: " + (self.stopped_by.message if self.stopped_by else "the ranks did not start"),
                    )
                )
        self.result.checks = list(self._checks.values())
        self.result.summary["rounds"] = max(self._rounds.values(), default=0)
        if self.stopped_by:
            self.result.add_failure(self.stopped_by)
        return self.result

    def _run_on_ranks(self, names: list[str]) -> None:
        launches = 0
        with self._session as session:
            while waiting := [name for name in names if name not in self._rounds or time.monotonic() < self._end]:
                if (peers := self._placement.peers) and launches:  # The last launch's store may still be closing.
                    self._placement = replace(self._placement, peers=replace(peers, port=peers.port + 1))
                task, self._in_hand = self._task(waiting, launches), None
                tell(f"running {', '.join(waiting)} on {self._placement.world_size} ranks")
                # The ranks' own output goes to stderr, so that --json stays JSON.
                failure = session.run(task).failure
                launches += 1
                if failure and failure.kind == "usage":
                    raise failure
                if session.interruption or (failure and failure.kind == "interrupted"):
                    self.stopped_by = session.interruption or failure
                    return
                if failure is None:
                    if any(name not in self._rounds for name in waiting):
                        self._keep(
                            Check("launch", FAIL, "the ranks could not report to the launcher. Run `seatrial doctor`.")
                        )
                    return
                can_go_on = self._leave_out_bad_hosts(failure) or self._in_hand
                self._keep(Check.from_failure(failure, self._in_hand or "launch"))
                if self._in_hand:
                    self._rounds[self._in_hand] = self._rounds.get(self._in_hand, 0) + 1
                    names = [name for name in names if name != self._in_hand]
                if not can_go_on:
                    return

    def _leave_out_bad_hosts(self, failure: Failure) -> bool:
        placement = self._placement
        if placement.launcher == "torchrun":
            return False
        bad = recovery.bad_hosts(self._session, placement, failure)
        if not 0 < len(bad) < len(placement.hosts):
            return False
        tell(f"going on without {', '.join(bad)}")
        self._placement = replace(placement, hosts=[host for host in placement.hosts if host not in bad])
        return True

    def _task(self, names: list[str], launches: int) -> Task:
        args = self._args
        settings = {
            "checks": names,
            "device": args.device,
            "timeout": args.timeout,
            "inject": args.inject and str(args.inject),
            "min_busbw": args.min_busbw,
            "duration": max(0, round(self._end - time.monotonic())),
            "folder": str(self._folder.resolve()),
            "every_node_reports": bool(self._placement.peers),
        }
        command = [sys.executable, "-m", "seatrial.checks.harness.worker", json.dumps(settings)]
        context = JobContext(attempt=launches)
        return Task(
            command, self._placement, patience=args.timeout, context=context, log=sys.stderr, on_event=self._hear
        )

    def _hear(self, heard: Event) -> None:
        event = heard.news if isinstance(heard, Checked) else {}
        if "world" in event and not self.result.topology:
            self.result.versions, self.result.topology = event["world"]
        if "started" in event:
            self._in_hand = name = event["started"]
            if name not in self._rounds:
                tell(f"{name} ...")
            elif self._rounds[name] == max(self._rounds.values()):
                tell(f"round {self._rounds[name] + 1}, with {self._end - time.monotonic():.0f} s left")
        if "finished" in event:
            self._rounds[event["finished"]] = self._rounds.get(event["finished"], 0) + 1
            self._in_hand = None
            for check in event["checks"]:
                self._keep(Check(**check))

    def _keep(self, check: Check) -> None:
        """Of the rounds of a soak test, the first of the worst stands."""
        earlier = self._checks.get(check.name)
        if earlier is None or severity(check.status) > severity(earlier.status):
            self._checks[check.name] = check
            if check.status != SKIP:
                tell(f"{check.status} {check.name}")
