# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Asks the watcher of this host's GPUs. It is the agent's, and so outlives every worker."""

from seatrial.acceptance.checks.health import AskWatcher
from seatrial.acceptance.hosts.health.record import Watched
from seatrial.acceptance.hosts.health.watcher import Watcher
from seatrial.probes.bench import Bench

_watchers: list[Watcher] = []


def begin_on_host() -> None:
    _watchers.append(Watcher())


def measure(bench: Bench, request: AskWatcher) -> Watched | None:
    return _watchers[0].ask(request.seconds, then_afresh=request.then_afresh)
