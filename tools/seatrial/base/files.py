# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Writing files so that readers see them whole or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from seatrial.base.errors import Failure
from seatrial.protocol import Kind


@contextlib.contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename. A failure leaves the old file as it was."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:
        raise write_failure(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_atomically(path: Path, content: str | bytes | memoryview) -> None:
    with atomic_writer(path) as stream:
        stream.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_failure(path: Path, error: OSError) -> Failure:
    return Failure(
        f"cannot write {path}: {error.strerror or error}. Free some space, or choose a writable folder.",
        kind=Kind.STORAGE,
    )


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Be the only process, of any job on any host that shares the folder, to make `path`."""
    from filelock import FileLock

    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise write_failure(path, error) from None
    try:
        yield
    finally:
        lock.release()


def cache_dir(env: Mapping[str, str] = os.environ) -> Path:
    if env.get("SEATRIAL_CACHE"):
        return Path(env["SEATRIAL_CACHE"])
    return Path(env.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seatrial"
