# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""One job at a time in a folder, on any file system, with nothing to clean up after a kill.

A file lock answers at once on one host. Shared file systems may lack locks, keep them to each host, or hold a
dead host's for minutes, so a holder also counts up in the file, and others watch whether it still does.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import socket
import threading
import time
from pathlib import Path

from seatrial.base.errors import UsageError
from seatrial.base.files import write_failure

_NAME = ".seatrial-lock"
_BEAT_SECONDS, _SILENCE_SECONDS = 1.0, 6.0
_LINE_BYTES = 320
_RESERVE_BYTES = 256 << 10


class Claim:
    """It also keeps room for a verdict, in case the disk fills."""

    def __init__(self, folder: Path) -> None:
        self._path, self._released = folder.absolute() / _NAME, threading.Event()
        self._made = [each for each in self._path.parents if not os.path.lexists(each)]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = _create(self._path)
        except OSError as error:
            raise write_failure(folder, error) from None
        self._write(0)
        with contextlib.suppress(OSError):  # Random, since some file systems store zeros in no room.
            os.pwrite(self._file, os.urandom(_RESERVE_BYTES), _LINE_BYTES)
        self._beater = threading.Thread(target=self._beat, name="claim", daemon=True)
        self._beater.start()

    def free_reserve(self) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(self._file, _LINE_BYTES)

    def close(self) -> None:
        """A folder that was made for it, and is still empty, goes too."""
        if self._released.is_set():
            return
        self._released.set()
        self._beater.join(_BEAT_SECONDS)
        with contextlib.suppress(OSError):
            if _is_at(self._file, self._path):
                self._path.unlink()
        with contextlib.suppress(OSError):
            os.close(self._file)
            for folder in self._made:
                folder.rmdir()

    def _beat(self) -> None:
        for count in itertools.count(1):
            if self._released.wait(_BEAT_SECONDS):
                return
            self._write(count)

    def _write(self, count: int) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._file, f"{socket.gethostname()} {os.getpid()} {count}".encode().ljust(_LINE_BYTES), 0)
            os.fsync(self._file)  # Other hosts see nothing before.


def _create(path: Path) -> int:
    while True:
        with contextlib.suppress(FileExistsError):
            _try_lock(file := os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666))
            return file
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as other:
            host, process, *_ = *_line(path).split(), "?", "?"
            is_free = _try_lock(other.fileno()) if host == socket.gethostname() else None
            if is_free is False or (is_free is None and _counts_on(path)):
                raise UsageError(
                    f"{path.parent} is in use by another job (process {process} on {host}). Wait for it to end, or"
                    " name another folder."
                )
            if _is_at(other.fileno(), path):
                path.unlink()


def _try_lock(file: int) -> bool | None:
    """None where the file system has no locks. Unlike flock's, this kind is not inherited by a loader's workers."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def _counts_on(path: Path) -> bool:
    first, deadline = _line(path), time.monotonic() + _SILENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_BEAT_SECONDS / 5)
        if _line(path) != first:
            return True
    return False


def _line(path: Path) -> str:
    with path.open("rb") as stream:  # Opened anew each time, to get past a network file system's cache.
        return stream.read(_LINE_BYTES).decode(errors="replace")


def _is_at(file: int, path: Path) -> bool:
    return os.path.samestat(os.fstat(file), path.stat())
