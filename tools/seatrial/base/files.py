# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Writing files so that readers see them whole or not at all."""

import contextlib
import errno
import glob
import itertools
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from seatrial.base.errors import Failure, UsageError
from seatrial.protocol import Kind

_ADVICE = {
    errno.ENOSPC: "Free some space, or inodes: see df and df -i.",
    errno.EDQUOT: "Free some of your quota.",
    errno.EFBIG: "Raise the limit on a file's size: see ulimit -f.",
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Choose a writable folder."),
    **dict.fromkeys((errno.EEXIST, errno.ENOTDIR), "A file stands where a folder must be."),
}


def local_path(path: str | Path) -> Path:
    """`Path` alone would take s3://bucket for the folder `s3:`, and what is written there would seem to be safe."""
    if url := re.match(r"[A-Za-z][\w+.-]+:(?=/)", str(path)):
        raise UsageError(f"{url[0]}// is a URL, and a path is needed. Mount that storage, or copy to and from it")
    return Path(path)


@contextlib.contextmanager
def atomic_writer(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename. A failure leaves the old file as it was."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:
        raise write_failure(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def remove_drafts(path: Path) -> None:
    """What killed writers of `path` have left. Only its sole writer may call this."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.tmp"):
        with contextlib.suppress(OSError):
            draft.unlink()


def write_atomically(path: Path, content: str | bytes | memoryview) -> None:
    with atomic_writer(path) as stream:
        stream.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_failure(path: Path, error: OSError) -> Failure:
    advice = _ADVICE.get(error.errno or 0, "")
    return Failure(f"cannot write {path}: {error.strerror or error}. {advice}".strip(), kind=Kind.STORAGE)


def set_aside(path: Path) -> list[tuple[Path, Path]]:
    """Rename `path` to NAME.previous, and an earlier one of that name to the next free number. Returns the moves."""
    previous = path.with_name(f"{path.stem}.previous{path.suffix}")
    numbered = (previous.with_name(f"{path.stem}.previous.{number}{path.suffix}") for number in itertools.count(1))
    if not os.path.lexists(path):
        return []
    moves = [(path, previous)]
    if os.path.lexists(previous):
        moves.insert(0, (previous, next(each for each in numbered if not os.path.lexists(each))))
    try:
        for old, new in moves:
            old.rename(new)
    except OSError as error:
        raise write_failure(path, error) from None
    return moves


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Be the only process, of any job on any host that shares the folder, to make `path`."""
    from filelock import FileLock

    lock = FileLock(path.with_name(f".{path.name}.lock"), mode=0o666)  # It stays, and teammates must open it too.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise write_failure(path, error) from None
    try:
        remove_drafts(path)
        yield
    finally:
        lock.release()


def cache_dir(env: Mapping[str, str] = os.environ) -> Path:
    if env.get("SEATRIAL_CACHE"):
        return Path(env["SEATRIAL_CACHE"])
    return Path(env.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seatrial"
