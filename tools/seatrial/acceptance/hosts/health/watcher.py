# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A process of its own that watches a host's GPUs, so that a hung driver costs one finding and nothing else."""

import contextlib
import select
import shutil
import socket
import subprocess
import sys
import time

import msgspec

from seatrial.acceptance.hosts.health import nvidia, tools
from seatrial.acceptance.hosts.health.record import Health, Watched
from seatrial.base.secrets import redact

_SAMPLE_SECONDS = 1.0

_SECONDS_TO_FREE = 5


class Watcher:
    """It watches from now on, and ends when its last asker has. A forked process may ask too."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            end = theirs.fileno()
            self._process = subprocess.Popen([sys.executable, "-m", __name__], stdin=end, stdout=end)

    def ask(self, seconds: float, *, read_again: bool = True, then_afresh: bool = False) -> Watched | None:
        """None where no maker's library or tool is installed. With `then_afresh`, the next answer starts from now."""
        self._socket.settimeout(seconds)
        try:
            self._socket.sendall(b"afresh\n" if then_afresh else b"again\n" if read_again else b"\n")
            with self._socket.makefile("rb") as stream:
                answer: Watched | None = msgspec.json.decode(stream.readline(), type=Watched | None)
                return answer
        except (OSError, msgspec.DecodeError) as error:
            cause = f"nothing within {seconds:.0f} s" if isinstance(error, TimeoutError) else "its reader crashed"
            silent = Health("the GPU driver", error=cause)
            return Watched(silent, silent)

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver may never end.
            self._process.wait(2)


def read_health(seconds: float) -> Health | None:
    with contextlib.closing(Watcher()) as watcher:
        watched = watcher.ask(seconds, read_again=False)
        if watched and any(gpu.is_held_by_nobody for gpu in watched.before.gpus):
            time.sleep(_SECONDS_TO_FREE)  # The driver may still be clearing up after the job before.
            watched = watcher.ask(seconds, read_again=True)
            return watched.after if watched else None
    return watched.before if watched else None


def _read() -> Health | None:
    health = nvidia.read()
    for tool, read in {"amd-smi": tools.read_amd, "xpu-smi": tools.read_intel}.items():
        try:
            health = health or (read() if shutil.which(tool) else None)
        except (OSError, ValueError, LookupError, TypeError) as error:
            health = Health(tool, error=redact(str(error)).partition("\n")[0][:200])
    return health


def _serve() -> None:
    before, began = _read(), time.monotonic()
    listener = nvidia.Listener(before) if before and before.source == "NVML" and not before.error else None
    while True:
        is_asked = select.select([sys.stdin], [], [], _SAMPLE_SECONDS if listener else None)[0]
        if listener:
            listener.sample()
        if not is_asked:
            continue
        if not (question := sys.stdin.readline()):
            return
        watched = None
        if before:
            after = (_read() or Health(before.source, error="it has gone")) if question.strip() else before
            watched = Watched(before, after, seconds=time.monotonic() - began)
            if listener:
                watched.faults, watched.throttled, watched.peaks = listener.faults, listener.throttled, listener.peaks
            if question.strip() == "afresh" and not after.error:
                before, began = after, time.monotonic()
                if listener:
                    listener.start_afresh()
        sys.stdout.buffer.write(msgspec.json.encode(watched) + b"\n")
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()
