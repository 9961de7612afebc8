# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Tidying up after a probe, though its worker may be killed at any moment."""

import contextlib
import subprocess
from collections.abc import Iterator


@contextlib.contextmanager
def afterwards(script: str, argument: str) -> Iterator[None]:
    """A shell runs `script`, with the argument as $0, when the block ends or this process does."""
    words = ["/bin/sh", "-c", f"read -r _; {script}", argument]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True):
        yield
