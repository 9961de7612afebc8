# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Local text, as a stream of pieces. None ends a document. No file is ever read whole."""

import itertools
import json
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from seatrial.base.console import some
from seatrial.base.errors import UsageError, import_extra
from seatrial.base.text import COMPRESSED, read_lines

Pieces = Iterator[str | None]
Render = Callable[[dict[str, Any], str], str]
"""The text of a row with `messages`, given its place for errors."""

_PIECE_CHARACTERS = 1 << 16
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_KINDS = (".txt", ".text", ".md", ".rst", ".parquet", *_JSON_LINES)
_ABOUT_THE_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")  # From `datasets`.
# Only the text is used, and Python refuses to read a whole number of thousands of digits.
_decode = json.JSONDecoder(parse_int=float).decode


def builtin_pieces() -> Pieces:
    """Real text that every Python ships: its help topics and its library's sources."""
    from pydoc_data.topics import topics

    for name in sorted(topics):
        yield from (topics[name], None)
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if path.stem != "sitecustomize":  # The one file that differs between two installs of one Python.
            yield from (path.read_text(encoding="utf-8", errors="replace"), None)


def corpus_files(name: str) -> list[Path]:
    root = Path(name).expanduser()
    if root.is_file():
        return [root]
    if not root.is_dir():
        raise UsageError(f"--dataset {name}: there is no such file or folder")
    visible = (
        path for path in root.rglob("*") if not any(part.startswith(".") for part in path.relative_to(root).parts)
    )
    files = sorted(path for path in visible if path.is_file() or path.is_symlink())
    if not any(map(_is_data, files)):
        raise UsageError(f"{root} has no file that ends in {', '.join(_KINDS)}")
    return files


def passed_over(files: list[Path]) -> str | None:
    """A warning, if a folder has more than its data."""
    others = [path.name for path in files if not _is_data(path)] if len(files) > 1 else []
    return f"not read, since they are not files of text, JSON Lines or Parquet: {some(others)}" if others else None


def has_chats(files: list[Path]) -> bool:
    """By the first row of each file."""
    tables = (path for path in _to_read(files) if _kind(path) in _JSON_LINES)
    return any(_is_chat(row) for path in tables for _, _, row in itertools.islice(_rows(path), 1))


def file_pieces(files: list[Path], render: Render | None = None) -> Pieces:
    for path in _to_read(files):
        if _kind(path) in _JSON_LINES:
            yield from _json_lines(path, render)
        else:
            yield from (_parquet if _kind(path) == ".parquet" else _text)(path)


def text_column(names: list[str], place: str) -> str:
    """The column called text, in any letter case."""
    found = "text" if "text" in names else next((name for name in names if name.strip().lower() == "text"), None)
    if found is None:
        raise UsageError(f'{place}: expected a "text" field, found {some(names) or "none"}')
    return found


def document(value: object, place: str) -> Pieces:
    if not isinstance(value, str):
        kind = "a number" if type(value) in (int, float) else type(value).__name__
        raise UsageError(f'{place}: "text" must be a string, and is {kind}')
    yield from (value, None)


def _to_read(files: list[Path]) -> list[Path]:
    return list(filter(_is_data, files)) if len(files) > 1 else files


def _is_chat(row: dict[str, Any]) -> bool:
    return "messages" in row and "text" not in (name.strip().lower() for name in row)


def _kind(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSED else name).suffix


def _is_data(path: Path) -> bool:
    return _kind(path) in _KINDS and path.name.lower() not in _ABOUT_THE_DATA and path.is_file()


def _text(path: Path) -> Pieces:
    lines, size = [], 0
    for _, line in read_lines(path):
        lines.append(line)
        size += len(line)
        if size >= _PIECE_CHARACTERS:
            yield "".join(lines)
            lines, size = [], 0
    yield from ("".join(lines), None)


def _json_lines(path: Path, render: Render | None) -> Pieces:
    for place, line, row in _rows(path):
        if not _is_chat(row):
            yield from document(row[text_column(list(row), place)], place)
        elif render:
            yield from (render(_with_whole_numbers(line, place), place), None)
        else:
            raise UsageError(
                f'{place}: this is a chat, and the file began with "text". Give chats a file of their own.'
            )


def _with_whole_numbers(line: str, place: str) -> Any:
    """A template prints a tool's arguments, in which 3 is not 3.0."""
    try:
        return json.loads(line)
    except ValueError as error:
        raise UsageError(f"{place}: {error}") from None


def _rows(path: Path) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each one's place, line and object."""
    for number, line in read_lines(path):
        if not line.strip():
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
        yield place, line, row


def _parquet(path: Path) -> Pieces:
    parquet, arrow = import_extra("pyarrow.parquet", "hub"), import_extra("pyarrow", "hub")
    try:
        file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        batches = file.iter_batches(256, columns=[text_column(file.schema_arrow.names, str(path))])
        for number, value in enumerate((value for batch in batches for value in batch[0].to_pylist()), 1):
            yield from document(value, f"{path}, row {number}")
    except (arrow.ArrowException, OSError) as error:
        raise UsageError(f"{path}: not a readable Parquet file: {error}") from None
