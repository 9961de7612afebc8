# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Passes a rank's output on in whole lines.

Unbuffered, Python's `print` writes its text and its newline apart, so the lines of two ranks would run together.
"""

import contextlib
import os
import select
import threading
from typing import IO

_PATIENCE_SECONDS = 0.5
"""After that, an unfinished line is a prompt or a progress bar."""
_LONGEST_LINE = 1 << 16


class Relay(threading.Thread):
    def __init__(self, source: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self._source, self._is_last_call = source, False
        self.start()

    def finish(self) -> None:
        """When the rank has ended. A process that it left behind may hold the pipe open for ever."""
        self._is_last_call = True
        self.join()

    def run(self) -> None:
        # If nobody reads us any more, closing the pipe tells the rank so.
        with self._source, contextlib.suppress(OSError):
            rest, is_over = b"", False
            while not is_over:
                was_last_call = self._is_last_call
                is_ready = bool(select.select([self._source], [], [], _PATIENCE_SECONDS)[0])
                data = os.read(self._source.fileno(), 1 << 20) if is_ready else b""
                is_over = was_last_call or (is_ready and not data)
                lines = (rest + data).splitlines(keepends=True)
                waits = (
                    data and not is_over and not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < _LONGEST_LINE
                )
                rest = lines.pop() if waits else b""
                for line in lines:  # One write each, which a pipe keeps whole up to 4 KiB.
                    while line:
                        select.select([], [1], [])  # Another process may have made it non-blocking.
                        line = line[os.write(1, line) :]
