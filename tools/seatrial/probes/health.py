# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Asks the watcher of this host's GPUs. It is the agent's, and so outlives every worker."""

from seatrial.acceptance.checks.health import AskWatcher
from seatrial.acceptance.health.record import Watched
from seatrial.acceptance.health.watcher import Watcher
from seatrial.probes.bench import Bench

_watchers: list[Watcher] = []


def begin_on_host() -> None:
    _watchers.append(Watcher())


def measure(bench: Bench, order: AskWatcher) -> Watched | None:
    return _watchers[0].ask(order.seconds)
