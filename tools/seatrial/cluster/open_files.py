# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Open files. Rank 0 needs some for every other rank, and the usual soft limit of 1,024 is soon reached."""

import contextlib
import resource
import sys

from seatrial.base.errors import UsageError

# Each rank and its watchdog connect to rank 0's store, and each rank reports its part of a checkpoint there.
_FILES_FOR_A_RANK, _OTHER_FILES = 3, 128
# A script's own groups, and an all-to-all on CPUs, each take another socket for every rank.
_AMPLE = 8


def files_needed(ranks: int) -> int:
    return _FILES_FOR_A_RANK * ranks + _OTHER_FILES


def most_open_files() -> int:
    """The hard limit, up to which a process may raise its own."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return sys.maxsize if hard == resource.RLIM_INFINITY else hard


def too_few_files(limit: int, ranks: int) -> str | None:
    if limit >= files_needed(ranks):
        return None
    return (
        f"a job of {ranks:,} ranks needs {files_needed(ranks):,} open files on its first host, and the hard limit is"
        f" {limit:,}. Have it raised: LimitNOFILE for the scheduler's daemon, or --ulimit nofile for a container."
    )


def allow_files_for(ranks: int) -> None:
    """Raise the soft limit of this process, and so of all that it starts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(_AMPLE * files_needed(ranks), most_open_files())
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def require_files_for(ranks: int) -> None:
    allow_files_for(ranks)
    if cause := too_few_files(most_open_files(), ranks):
        raise UsageError(cause)


def share_limit_with(process: int) -> None:
    """For the launcher that started this process, where it holds the store."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # It may be another user's, and then it fails with an error of its own.
            resource.prlimit(process, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
