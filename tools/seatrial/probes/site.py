# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Runs a command of the site's own."""

import os
import signal
import subprocess
import threading

from seatrial.acceptance.checks.site import Ran, Run
from seatrial.base.console import printable
from seatrial.base.secrets import redact
from seatrial.launch.keeper import PASSED_SIGNALS
from seatrial.probes.bench import Bench
from seatrial.probes.sentry import afterwards

_LINES, _LINE_LENGTH, _KEPT_BYTES = 8, 200, 1 << 16
_AGENTS_VARIABLES = dict(os.environ)  # Before a worker changes them for its process group.


def measure(bench: Bench, request: Run) -> Ran:
    process = subprocess.Popen(
        ["/bin/sh", "-c", request.check.command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=_AGENTS_VARIABLES,
        start_new_session=True,
        preexec_fn=_heed_signals,  # noqa: PLW1509 - it takes no lock
    )
    tail = bytearray()

    def keep_tail() -> None:
        assert process.stdout is not None
        while chunk := os.read(process.stdout.fileno(), _KEPT_BYTES):
            tail.extend(chunk)
            del tail[:-_KEPT_BYTES]

    reader = threading.Thread(target=keep_tail, daemon=True)
    reader.start()
    with afterwards('kill -s KILL -- "-$0"', str(process.pid)):
        try:
            exit_code = process.wait(request.check.timeout)
        except subprocess.TimeoutExpired:
            exit_code = None
    reader.join(1)  # A daemon that it started may keep the pipe open.
    lines = (" ".join(line.split()) for line in printable(redact(tail.decode(errors="replace"))).splitlines())
    return Ran(exit_code, [line[:_LINE_LENGTH] for line in lines if line][-_LINES:])


def _heed_signals() -> None:
    """An agent ignores them, and its children would too."""
    for number in PASSED_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
