# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Argument parsing shared by the commands and the test cases."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from seatrial.base.console import size_text
from seatrial.base.errors import UsageError, suggestion
from seatrial.base.files import local_path


class Parser(argparse.ArgumentParser):
    """Takes `--a_b` and `--a-b` alike, allows no abbreviations, and suggests the nearest flag."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)
        self.register("type", Path, lambda text: Path(path_text(text)))

    def flags(self) -> dict[str, argparse.Action]:
        return {flag: action for action in self._actions for flag in action.option_strings}

    def respell(self, word: str) -> str:
        """`word` as this parser declares it, if it is one of its flags in another spelling."""
        name, equals, value = word.partition("=")
        if name.startswith("--"):
            for flag in self.flags():
                if flag.replace("_", "-") == name.replace("_", "-"):
                    return flag + equals + value
        return word

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        parsed, rest = self.parse_known_args([self.respell(word) for word in words])
        if rest:
            name = rest[0].partition("=")[0]
            what = "unknown flag" if name.startswith("-") else "unexpected argument"
            raise UsageError(f"{what} {name}.{suggestion(name, self.flags())} See --help.")
        return parsed

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


def integer(low: int, high: int = 10**9) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.strip().removeprefix("-").isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"expected a whole number from {low} to {high}, got {text!r}")
        return int(text)

    return convert


def number(low: float, high: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"expected a number from {low:g} to {high:g}, got {text!r}")
        return value

    return convert


def size(low: int, high: int) -> Callable[[str], int]:
    """In bytes, from a number with K, M, G or T, which are powers of 1024."""

    def convert(text: str) -> int:
        found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", text.lower())
        count = int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) if found else 0
        if not low <= count <= high:
            limits = f"from {size_text(low)} to {size_text(high)}"
            raise argparse.ArgumentTypeError(f"expected a size such as 512M or 4G, {limits}, got {text!r}")
        return count

    return convert


def path_text(text: str) -> str:
    """For a path that must stay as it was typed. `type=Path` is checked in the same way."""
    try:
        local_path(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(error.message) from None
    return text


def switch(text: str) -> bool:
    if text not in ("0", "1"):
        raise argparse.ArgumentTypeError(f"expected 0 or 1, got {text!r}")
    return text == "1"


def comma_list(convert: Callable[[str], int]) -> Callable[[str], list[int]]:
    return lambda text: [convert(part) for part in text.split(",")]


def value_of(flag: str, command: Sequence[str]) -> str | None:
    """The last value that another program's command line gives to `flag`, in either spelling."""
    found = None
    for word, following in zip(command, [*command[1:], None], strict=False):
        name, equals, value = word.partition("=")
        if name.replace("_", "-") == flag.replace("_", "-"):
            found = value if equals else following
    return found


def split_at_dashes(words: list[str]) -> tuple[list[str], list[str]]:
    """The words before `--`, and those after it."""
    end = words.index("--") if "--" in words else len(words)
    return words[:end], words[end + 1 :]


SECONDS = number(1, 7 * 86400)
DURATION = re.compile(r"(\d+(?:\.\d+)?)([smhd]?)", re.IGNORECASE)


def duration(text: str) -> float:
    found = DURATION.fullmatch(text)
    if not found:
        raise argparse.ArgumentTypeError(f"expected a time such as 90, 30m, 8h or 3d, got {text!r}")
    return SECONDS(str(float(found[1]) * {"m": 60, "h": 3600, "d": 86400}.get(found[2].lower(), 1)))
