# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Expected failures. They print their cause and the way out, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import msgspec

from seatrial.base.secrets import redact
from seatrial.protocol import Failed, Kind


class Failure(Exception):
    """A run that cannot go on. `kind` tells the launcher whether another attempt could help.

    `speaker` is the rank that prints it where no launcher does. None: only the rank that raised it knows of it.
    `hosts` are to blame. `origin` is the host on which a program's own error showed first, and is not.
    """

    default_kind = Kind.ERROR
    default_exit_code = 1
    default_speaker: int | None = None

    def __init__(
        self,
        message: str,
        *,
        kind: Kind | str | None = None,
        exit_code: int | None = None,
        hosts: Iterable[str] = (),
        step: int | None = None,
        speaker: int | None = None,
        origin: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.kind = Kind(kind or self.default_kind)
        self.exit_code = exit_code or self.default_exit_code
        self.hosts = list(dict.fromkeys(hosts))
        self.step, self.origin = step, origin
        self.speaker = self.default_speaker if speaker is None else speaker

    @staticmethod
    def of(event: Failed) -> "Failure":
        return Failure(**msgspec.structs.asdict(event))

    def event(self) -> Failed:
        """For another process, and so without secrets."""
        message = redact(self.message).encode(errors="backslashreplace").decode()
        return Failed(message, self.kind, self.exit_code, self.hosts, self.step, self.speaker, self.origin)

    def is_spoken_by(self, rank: int) -> bool:
        return self.speaker in (None, rank)

    def to_dict(self) -> dict[str, Any]:
        """The keyword arguments that make an equal Failure in another process."""
        return msgspec.structs.asdict(self.event())


class UsageError(Failure):
    """Bad flags or a bad input file."""

    default_kind = Kind.USAGE
    default_exit_code = 2
    default_speaker = 0  # All ranks read the same flags and files.


def suggestion(word: str, choices: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest choice, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def unknown(what: str, word: str, choices: Iterable[str]) -> UsageError:
    names = list(choices)
    return UsageError(f"unknown {what} {word!r}.{suggestion(word, names)} Choose from: {', '.join(names)}.")


def describe_os_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)


def missing_extra(module: str, extra: str) -> UsageError:
    return UsageError(f'this needs the package {module}. In the seatrial checkout, run: pip install ".[{extra}]"')


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra) from None
