# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Signals to a rank's processes."""

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path

_SECONDS_BETWEEN_TRIES = 1.0


class RankGroup:
    """SIGUSR1 is our notice that time is running out. It would kill a process that does not handle it."""

    def __init__(self, group: int) -> None:
        self._group = group
        self._next_try: float | None = None

    def signal(self, number: int) -> None:
        if number == signal.SIGUSR1 and sys.platform == "linux":  # Only Linux tells who handles a signal.
            self._next_try = 0.0
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._group, number)

    def deliver_notice(self) -> None:
        """Call it often. The notice waits for a process that handles it, since a run does so only once it trains."""
        if self._next_try is None or time.monotonic() < self._next_try:
            return
        self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # It has ended.
                if os.getpgid(int(folder.name)) == self._group and _handles(folder, signal.SIGUSR1):
                    os.kill(int(folder.name), signal.SIGUSR1)
                    self._next_try = None


def _handles(process: Path, number: int) -> bool:
    caught = re.search(rb"^SigCgt:\s*(\w+)", (process / "status").read_bytes(), re.MULTILINE)
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)
