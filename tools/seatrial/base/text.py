# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The one reader for text files that people write: any line ending, UTF-8, -16 or -32, compressed or not."""

import contextlib
import importlib
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seatrial.base.errors import UsageError

MAX_SETTINGS_BYTES = 16 << 20
MAX_LINE_CHARACTERS = 64 << 20
COMPRESSED = (".gz", ".xz", ".bz2", ".zst", ".zstd")

_UNPACKERS = {rb"\x1f\x8b": "gzip", rb"\xfd7zXZ": "lzma", rb"BZh\d1AY&SY": "bz2", rb"\x28\xb5\x2f\xfd": "pyzstd"}
_HAS_NUL = "has NUL bytes, so it is binary, or UTF-16 with no mark. Save it as UTF-8."


def read_lines(path: Path, *, may_have_holes: bool = False) -> Iterator[tuple[int, str]]:
    """Numbered lines, each ending in a plain newline. With `may_have_holes`, NUL bytes are the caller's to judge."""
    number = 0
    with _opened(path, may_have_holes) as text:
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            number += 1
            if not (may_have_holes and "\0" in line):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise UsageError(
                        f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters"
                    )
                _require_text(line, path, number)
            line = line.lstrip("\ufeff")  # Joined files carry a byte-order mark in the middle too.
            yield number, line if line.endswith("\n") else line + "\n"


def read_settings(path: Path, limit: int = MAX_SETTINGS_BYTES) -> str:
    """The whole of a small file, such as a host file or TOML."""
    too_large = UsageError(f"{path} is larger than the limit of {limit >> 20} MiB")
    if path.is_file() and path.stat().st_size > limit:
        raise too_large
    with _opened(path) as stream:
        text = stream.read(limit + 1)
    _require_text(text, path, 1)
    if len(text) > limit:
        raise too_large
    text = re.sub("(?m)^\ufeff+", "", text) if "\ufeff" in text else text
    return text + "\n" * (bool(text) and not text.endswith("\n"))


@contextlib.contextmanager
def within_parser_limits(place: object) -> Iterator[None]:
    """Around a parser whose own syntax errors are handled inside."""
    try:
        yield
    except RecursionError:
        raise UsageError(f"{place}: it is nested too deeply") from None
    except ValueError:
        raise UsageError(f"{place}: it has a number with too many digits") from None


def read_json(path: Path, limit: int = MAX_SETTINGS_BYTES) -> Any:
    with within_parser_limits(path):
        try:
            return json.loads(read_settings(path, limit))
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None


@contextlib.contextmanager
def _opened(path: Path, may_have_holes: bool = False) -> Iterator[io.TextIOWrapper]:
    damage: tuple[type[Exception], ...] = (EOFError, UnicodeError, zlib.error, lzma.LZMAError)
    try:
        with path.open("rb") as raw:
            stream: Any = raw
            for module in (
                importlib.import_module(name) for mark, name in _UNPACKERS.items() if re.match(mark, raw.peek(10))
            ):
                stream, damage = module.open(raw), (*damage, OSError, getattr(module, "ZstdError", OSError))
            encoding = json.detect_encoding(stream.peek(4)[:4])
            if encoding.endswith(("-le", "-be")):  # Guessed from NUL bytes, which a binary file has too.
                if not (may_have_holes and stream.peek(2)[:2] == b"\0\0"):
                    raise UsageError(f"{path}, line 1: {_HAS_NUL}")
                encoding = "utf-8"
            # Bad bytes become surrogates, so that the error can name their line.
            yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except damage as error:
        raise UsageError(f"{path}: the file is damaged or cut short ({error})") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _require_text(text: str, path: Path, first_line: int) -> None:
    if ("\0" in text or not text.isascii()) and (bad := re.search("[\0\ud800-\udfff]", text)):
        line = first_line + text.count("\n", 0, bad.start())
        what = _HAS_NUL if bad[0] == "\0" else f"byte 0x{ord(bad[0]) & 0xFF:02x} is not UTF-8. Save the file as UTF-8."
        raise UsageError(f"{path}, line {line}: {what}")
