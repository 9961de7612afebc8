# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Local text, as a stream of pieces. None ends a document. No file is ever read whole."""

import json
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

from seatrial.base.errors import UsageError, import_extra
from seatrial.base.text import read_lines
from seatrial.data.folder import JSON_LINES, kind_of
from seatrial.data.rows import Row, columns_to_read, text_of, without_padding

Pieces = Iterator[str | None]
Document = Callable[[Row, str], str]
"""The text of a row, given its place for errors."""

# A run that an earlier release saved needs its text in these very pieces.
_PIECE_CHARACTERS = 1 << 16
_MOST_DIGITS = 640
# Python may refuse to read a longer whole number. A shorter one stays whole, since a template prints it.
_decode = json.JSONDecoder(parse_int=lambda digits: (int if len(digits) < _MOST_DIGITS else float)(digits)).decode


def builtin_pieces() -> Pieces:
    """Real text that every Python ships: its help topics and its library's sources."""
    from pydoc_data.topics import topics

    for name in sorted(topics):
        yield from (topics[name], None)
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if path.stem != "sitecustomize":  # The one file that differs between two installs of one Python.
            yield from (path.read_text(encoding="utf-8", errors="replace"), None)


def has_rows(path: Path) -> bool:
    return kind_of(path) in (*JSON_LINES, ".parquet")


def file_pieces(files: list[Path], document: Document = text_of) -> Pieces:
    for path in files:
        if has_rows(path):
            for row, place in (_parquet if kind_of(path) == ".parquet" else _json_lines)(path):
                yield from (document(row, place), None)
        else:
            yield from _text(path)


def _text(path: Path) -> Pieces:
    lines, size = [], 0
    for _, line in read_lines(path):
        lines.append(line)
        size += len(line)
        if size >= _PIECE_CHARACTERS:
            yield "".join(lines)
            lines, size = [], 0
    yield from ("".join(lines), None)


def _json_lines(path: Path) -> Iterator[tuple[Row, str]]:
    for number, line in read_lines(path):
        if line.isspace():
            continue
        place = f"{path}, line {number}"
        try:
            row = _decode(line)
        except RecursionError:
            raise UsageError(f"{place}: it is nested too deeply") from None
        except json.JSONDecodeError as error:
            raise UsageError(f"{place}: not one JSON object on one line: {error.msg}") from None
        if not isinstance(row, dict):
            raise UsageError(f'{place}: expected an object such as {{"text": "..."}}')
        yield row, place


def _parquet(path: Path) -> Iterator[tuple[Row, str]]:
    parquet, arrow = import_extra("pyarrow.parquet", "hub"), import_extra("pyarrow", "hub")
    try:
        file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        batches = file.iter_batches(256, columns=columns_to_read(file.schema_arrow.names, str(path)))
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield without_padding(row), f"{path}, row {number}"
    except (arrow.ArrowException, OSError) as error:
        raise UsageError(f"{path}: not a readable Parquet file: {error}") from None
