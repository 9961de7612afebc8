# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Starting a launcher's command line, and ending it with all that it started."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

import psutil

from seatrial.base.errors import UsageError
from seatrial.cluster.mpiexec import HOSTFILE, forwarding
from seatrial.launch.command import TORCHRUN, Line


@contextlib.contextmanager
def started(line: Line, **popen_options: Any) -> Iterator["subprocess.Popen[Any]"]:
    with tempfile.NamedTemporaryFile("w", prefix="seatrial-hosts-") as hosts:
        hosts.write(line.hostfile)
        hosts.flush()
        words = [word.replace(HOSTFILE, hosts.name) for word in line.words[: line.hostfile_within]]
        words += line.words[line.hostfile_within :]
        env = line.env | forwarding(line.mpi, line.env)
        try:
            # Apart from the terminal: on Ctrl-C, srun and torchrun would kill ranks that are saving.
            process = subprocess.Popen(words, env=env, start_new_session=True, **popen_options)
        except OSError as error:
            raise UsageError(
                f"cannot run {words[0]}: {error.strerror}. Install it, or choose another --launcher."
            ) from None
        try:
            yield process
        finally:
            _end(process)


def _end(process: "subprocess.Popen[Any]") -> None:
    if process.poll() is not None:
        return
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        family = psutil.Process(process.pid).children(recursive=True)
    # srun and mpiexec need a moment to end their remote tasks. torchrun has none, and would print a traceback.
    if TORCHRUN not in process.args:  # type: ignore[operator]
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    process.wait()
