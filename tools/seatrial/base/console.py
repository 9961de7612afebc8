# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Output that suits a terminal and a log alike."""

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

_LOG_PROGRESS_SECONDS = 15.0
_STYLES = {
    "PASS": "green",
    "WARN": "yellow",
    "FAIL": "bold red",
    "SKIP": "dim",
    "INTERRUPTED": "yellow",
    "INCOMPLETE": "yellow",
}

output_errors: list[OSError] = []


def use_utf8() -> None:
    """Batch jobs often have an ASCII locale, in which printing a user's text would crash."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def say(text: str) -> None:
    _write(sys.stdout, text + "\n")


def tell(text: str) -> None:
    """A remark about the work, kept out of its output."""
    _write(sys.stderr, f"seatrial: {text}\n")


def flush() -> None:
    _write(sys.stdout, "")


def _write(stream: TextIO, text: str) -> None:
    """One write a line, so that lines from several ranks do not mix. The work goes on if nobody reads them."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            output_errors.append(error)
            tell(f"error: the rest of the output is lost: {error.strerror}")


def printable(text: str) -> str:
    """Users' text, without anything that a terminal would act on."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.2f} TiB"


def figure(value: float | None) -> str:
    """Three digits, and no exponent for a large one."""
    return "-" if value is None else f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}"


def some(items: Iterable[object], most: int = 8) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell), style=_STYLES.get(cell, "")) for cell in row))
    on_terminal = sys.stdout.isatty()
    console = Console(force_terminal=on_terminal, width=None if on_terminal else 120)
    with console.capture() as captured:
        console.print(table)
    say("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextlib.contextmanager
def progress(label: str, total: float | None, *, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Yields `advance(amount)`: a bar on a terminal, and an occasional plain line in a log."""
    if not shown:
        yield lambda _amount: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        console = Console(stderr=True)
        with Progress(
            console=console, transient=True, refresh_per_second=2, redirect_stdout=sys.stdout.isatty()
        ) as bar:
            task = bar.add_task(escape(printable(label)), total=total)
            yield lambda amount: bar.advance(task, amount)
    else:
        done, last_line = 0.0, time.monotonic()

        def advance(amount: float) -> None:
            nonlocal done, last_line
            done += amount
            if time.monotonic() - last_line > _LOG_PROGRESS_SECONDS:
                last_line = time.monotonic()
                tell(f"{label}: {done / total:.0%}" if total else f"{label}: {done:,.0f}")

        yield advance
