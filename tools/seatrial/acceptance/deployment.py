# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""From a session to a trial: agents on every host that can take one, and a finding for each that cannot."""

import contextlib
import sys
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from seatrial.acceptance.crew import LiveCrew
from seatrial.acceptance.orders import Seat
from seatrial.acceptance.plan import QUICK
from seatrial.acceptance.roster import Roster
from seatrial.acceptance.stations import Describe
from seatrial.acceptance.trial import Procedure, Trial
from seatrial.base.console import some
from seatrial.cluster.ranks import shared_devices
from seatrial.launch.session import Session
from seatrial.protocol import Kind
from seatrial.results.findings import Component, Finding, judged
from seatrial.results.result import FAIL, Check, Result


@dataclass
class Deployment:
    session: Session
    procedures: Sequence[Procedure]
    device: str
    patience: float
    folder: Path
    outcome: tuple[str, int] = (FAIL, 1)
    """The verdict and exit code for the other nodes' launchers."""
    _reported: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._files = contextlib.ExitStack()
        self.roster = self._roster(None)

    def __enter__(self) -> "Deployment":
        """Starts the agents, and returns at once."""
        self.roster = self._roster(self._files.enter_context((self.folder / "ranks.log").open("a")))
        self.crew = LiveCrew(self.roster, self.device, self.patience, self.folder)
        self.trial = Trial(self.crew, {}, QUICK, self.patience, folder=self.folder, session=self.session)
        self.trial.case_flags = (f"--device={self.device}", f"--timeout={self.patience}")
        self.roster.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.roster.close(*self.outcome)
        self._files.close()

    def muster(self, limit: float, result: Result) -> None:
        """Waits for the agents, and learns their devices."""
        roster, trial = self.roster, self.trial
        roster.muster(limit)
        work = [((seat,), Describe(self.crew.contact(seat)[0])) for seat in trial.seats]
        for outcome in trial.run(work, 2 * self.patience):
            if outcome.failure:
                roster.lose(outcome.seats[0].host, f"cannot use its device ({outcome.failure.message})")
            else:
                trial.stations[outcome.seats[0]] = outcome.answers[0]
        on_cpu = [host for host in trial.hosts if trial.stations[Seat(host)].on_cpu]
        for host in on_cpu if len(on_cpu) < len(trial.hosts) else ():
            roster.lose(host, "has no accelerator that torch can use, while other hosts have")
        if shared := shared_devices([(seat.host, trial.stations[seat].identity) for seat in trial.seats]):
            if not shared.hosts:
                raise shared
            for host in shared.hosts:
                roster.lose(host, "has fewer devices in sight than ranks, while other hosts have enough")
        if trial.hosts:
            station, self.crew.block = trial.any_station, trial.block
            sizes = {"world_size": len(trial.seats), "local_world_size": roster.per_node}
            result.versions, result.topology = station.versions, station.topology | sizes | {"hosts": trial.hosts}

    def losses(self, name: str) -> list[Check]:
        """A check of that name, if hosts were lost since the last call."""
        lost = {host: why for host, why in self.roster.lost.items() if host not in self._reported}
        self._reported.update(lost)
        action = "See ranks.log, and run `seatrial doctor` on it."
        findings = [
            Finding(Component.HOST, host, f"it {why}", "it to take part", action, [host]) for host, why in lost.items()
        ]
        if len(lost) == len(self.roster.names) > 1:
            action = "All fail alike, so check the install, and that the hosts can reach the launcher."
            findings = [Finding(Component.FLEET, some(lost), findings[0].measured, "them to take part", action)]
        return [judged(name, findings, "")] if lost else []

    def idle_accelerators(self) -> list[Check]:
        """A verdict on the CPUs must not pass for one on the GPUs."""
        remarks = [remark for seat in self.trial.seats if (remark := self.trial.stations[seat].idle_accelerators)]
        action = "Check the driver, and run 0.create-venv.sh --cuda. To test only the CPUs, pass --device cpu."
        findings = [
            Finding(Component.FLEET, "the install", remark, "the GPUs in use", action) for remark in remarks[:1]
        ]
        return [judged("accelerators", findings, "")] if findings else []

    def excuse(self, hosts: Sequence[str], why: str) -> None:
        """Go on without hosts that already have a finding."""
        self._reported.update(hosts)
        for host in hosts:
            self.roster.lose(host, why)

    def line(self) -> str:
        return str(self.session.line(self.roster.task(self.session.placement.hosts)))

    def follow(self) -> int:
        """On a node that does not lead: lend it to node 0's launcher, whose verdict ends it."""
        launch = self.session.start(self._roster(sys.stderr).task(self.session.placement.hosts))
        while not futures.wait([launch], 0.1).done:
            if stop := self.session.signalled:
                raise stop
        failure = launch.result().failure
        if failure and failure.kind is not Kind.EXIT:
            raise failure
        return launch.result().exit_code

    def _roster(self, log: IO[str] | None) -> Roster:
        probes = sorted({probe for each in self.procedures for probe in each.probes})
        return Roster(self.session, probes, self.patience, log)
