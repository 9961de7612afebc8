# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The one reader for text files that people write: any line ending, UTF-8, -16 or -32."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from seatrial.base.errors import UsageError

MAX_SETTINGS_BYTES = 16 << 20
MAX_LINE_CHARACTERS = 64 << 20
_HAS_NUL = "has NUL bytes, so it is binary, or UTF-16 with no mark. Save it as UTF-8."


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, each ending in a plain newline. A gzipped file is unpacked on the way."""
    number = 0
    try:
        with path.open("rb") as raw:
            stream: io.BufferedReader | gzip.GzipFile = raw
            if raw.peek(2)[:2] == b"\x1f\x8b":
                stream = gzip.GzipFile(fileobj=raw)
            encoding = json.detect_encoding(stream.peek(4)[:4])
            if encoding.endswith(("-le", "-be")):  # Guessed from NUL bytes, which a binary file has too.
                raise UsageError(f"{path}, line 1: {_HAS_NUL}")
            # Bad bytes become surrogates, so that the error can name their line.
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                _require_text(line, f"{path}, line {number}")
                # Joined files carry a byte-order mark in the middle too.
                line = line.lstrip("\ufeff")
                yield number, line if line.endswith("\n") else line + "\n"
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UsageError(f"{path}, line {number + 1}: the file is damaged or cut short ({error})") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def read_settings(path: Path, limit: int = MAX_SETTINGS_BYTES) -> str:
    """The whole of a small file, such as a host file or TOML."""
    too_large = UsageError(f"{path} is larger than the limit of {limit >> 20} MiB")
    if path.is_file() and path.stat().st_size > limit:
        raise too_large
    lines, size = [], 0
    for _, line in read_lines(path):
        size += len(line)
        if size > limit:
            raise too_large
        lines.append(line)
    return "".join(lines)


def _require_text(line: str, place: str) -> None:
    if len(line) > MAX_LINE_CHARACTERS:
        raise UsageError(f"{place}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    if "\0" in line:
        raise UsageError(f"{place}: {_HAS_NUL}")
    if not line.isascii():
        try:
            line.encode()
        except UnicodeEncodeError as error:
            byte = ord(line[error.start]) & 0xFF
            raise UsageError(f"{place}: byte 0x{byte:02x} is not UTF-8. Save the file as UTF-8.") from None
