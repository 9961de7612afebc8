# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""JSON Lines files that grow as a run goes: `metrics.jsonl` and `attempts.jsonl`."""

import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seatrial.base.console import tell
from seatrial.base.errors import UsageError
from seatrial.base.files import atomic_writer, write_failure
from seatrial.base.text import read_lines
from seatrial.results.result import FORMAT, strict_json

Row = dict[str, Any]

_MOST_LISTED_RANKS, _SLOWEST_RANKS = 128, 16


def append_row(path: Path, row: Row) -> None:
    """Whole or not at all."""
    line = json.dumps(strict_json(row) | {"format": FORMAT}).encode() + b"\n"
    try:
        with path.open("ab", buffering=0) as stream:
            size, written = stream.tell(), 0
            try:
                while written < len(line):
                    written += stream.write(line[written:])
            except OSError:
                stream.truncate(size)
                raise
    except OSError as error:
        raise write_failure(path, error) from None


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a file that may be absent, end in the half line of a killed run, or have a crashed host's holes."""
    broken = None
    for number, line in read_lines(path, may_have_holes=True) if path.exists() else ():
        if not line.strip():
            continue
        if "\0" in line:
            tell(f"warning: {path}, line {number}: NUL bytes, as a host's crash leaves. The rows there are lost.")
            yield from (
                row for row in map(_row_of, filter(None, line.split("\0"))) if row and row.pop("format", None) == FORMAT
            )
        elif broken:
            raise UsageError(f"{path}, line {broken}: not a JSON object")
        elif (row := _row_of(line)) is None:
            broken = number
        elif (version := row.pop("format", FORMAT)) != FORMAT:
            raise UsageError(f"{path}, line {number}: format {version!r}, and this seatrial reads format {FORMAT}")
        else:
            yield row


def _row_of(line: str) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def rewind(path: Path, last_step: float = math.inf) -> None:
    """Leave only whole rows. Those after `last_step`, which will be trained again, move to a file of their own."""
    if not path.exists():
        return
    with atomic_writer(path) as kept:
        for row in read_rows(path):
            if (row.get("step") or 0) <= last_step:  # An attempt that never began to train has none.
                kept.write(json.dumps(row | {"format": FORMAT}).encode() + b"\n")
            else:
                append_row(path.with_suffix(".replaced.jsonl"), row)


def by_rank(step_seconds: list[float], data_seconds: list[float]) -> Row:
    """Each rank's figures. Of many ranks: the slowest, and the quickest and the median to hold them against."""
    if len(step_seconds) <= _MOST_LISTED_RANKS:
        return {"rank_step_seconds": step_seconds, "rank_data_seconds": data_seconds}
    by_step, by_data = (sorted(range(len(each)), key=each.__getitem__) for each in (step_seconds, data_seconds))
    chosen = sorted({*by_step[-_SLOWEST_RANKS:], *by_data[-_SLOWEST_RANKS:], by_data[0]})
    return {
        "some_ranks": [[rank, step_seconds[rank], data_seconds[rank]] for rank in chosen],
        "median_rank": [statistics.median(step_seconds), statistics.median(data_seconds)],
    }


def ranks_in(row: Row) -> dict[int, tuple[float, float]]:
    """The step's and the data's seconds, of the ranks that a row lists."""
    every = enumerate(zip(row.get("rank_step_seconds") or (), row.get("rank_data_seconds") or (), strict=False))
    return dict(every) | {rank: (step, data) for rank, step, data in row.get("some_ranks", ())}


def numbers_in(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}
