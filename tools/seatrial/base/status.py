# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A rank's line to `seatrial launch`, and the one rule for who prints a failure."""

import contextlib
import enum
import os

from seatrial import protocol
from seatrial.base.console import tell
from seatrial.base.errors import Failure
from seatrial.base.secrets import redact


class Voice(enum.Enum):
    LAUNCHER = enum.auto()
    THIS_RANK = enum.auto()
    ANOTHER_RANK = enum.auto()


def report(event: protocol.Event) -> bool:
    """Append an event to the file that this rank's keeper forwards. False if no launcher listens."""
    with contextlib.suppress(KeyError, OSError):
        # Not created here: in a container with a /tmp of its own, nobody would read it.
        with open(os.open(os.environ[protocol.variable("status_file")], os.O_WRONLY | os.O_APPEND), "wb") as stream:
            stream.write(protocol.encode(event))
        return True
    return False


def report_failure(failure: Failure, rank: int) -> Voice:
    """Who is to print `failure`: a launcher that listens, since it sees all ranks; or else its speaker."""
    if report(failure.event()):
        return Voice.LAUNCHER
    return Voice.THIS_RANK if failure.is_spoken_by(rank) else Voice.ANOTHER_RANK


def announce(failure: Failure, rank: int) -> None:
    """For a failure that no verdict shows."""
    if report_failure(failure, rank) is Voice.THIS_RANK:
        print_failure(failure)


def print_failure(failure: Failure) -> None:
    tell(("" if failure.kind is protocol.Kind.INTERRUPTED else "error: ") + redact(failure.message))
