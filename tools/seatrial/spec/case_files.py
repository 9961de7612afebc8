# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Which files of a case's folder are the case. People also keep environments and outputs there."""

import fnmatch
import os
import re
from collections.abc import Iterator
from pathlib import Path

from seatrial.base.console import size_text, some
from seatrial.base.errors import UsageError
from seatrial.spec.case import CASE_FILE, Case
from seatrial.spec.requirements import REQUIREMENTS

MAX_CASE_BYTES = 1 << 30
_OUTPUTS = ("runs", "checkpoints", "mlruns", "mlflow.db", "wandb", "snapshot.pt", "*.sqsh", "*.sif", "*.out")
_LEFT_OUT = (".*", "__pycache__", *_OUTPUTS)
# In an environment, in one of conda's, and in a run's folder.
_MARKS = ("pyvenv.cfg", "conda-meta", "run.json", "junit.xml")


def files_of(case: Case) -> list[Path]:
    """By their paths from the case's folder."""
    matches = re.compile("|".join(map(_as_regex, [CASE_FILE, REQUIREMENTS, *case.files]))).fullmatch
    found = {path.relative_to(case.home) for path in _walk(case.home, ())}
    return sorted({Path(case.script), *(path for path in found if matches(path.as_posix()))})


def require_fit_for_image(case: Case, files: list[Path]) -> None:
    sizes = {path: (case.home / path).stat().st_size for path in files}
    if sum(sizes.values()) > MAX_CASE_BYTES:
        largest = some(sorted(sizes, key=lambda path: -sizes[path]), 3)
        raise UsageError(
            f"{case.name} has {size_text(sum(sizes.values()))} of files, and the limit for an image is"
            f" {size_text(MAX_CASE_BYTES)}. The largest are {largest}. List what it needs as `files` in {CASE_FILE}."
        )
    for path in (path for path in files if fnmatch.fnmatch(path.name, "requirements*.txt")):
        if re.search(rb"://[^/\s:@]*:[^/\s$][^/\s]*@", (case.home / path).read_bytes()):
            raise UsageError(
                f"{case.home / path} has a password, which the image would keep. Name a private index in"
                " --build-arg PIP_EXTRA_INDEX_URL=..., which it does not keep."
            )


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Through links, since cases share modules that way."""
    above = (*above, folder.resolve())
    for path in folder.iterdir():
        if any(fnmatch.fnmatch(path.name, pattern) for pattern in _LEFT_OUT):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above and not any(os.path.exists(path / mark) for mark in _MARKS):
            yield from _walk(path, above)


def _as_regex(pattern: str) -> str:
    """`*` stays within a folder, and `**/` crosses any number. A folder's name stands for all that is in it."""
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    parts = re.split(r"(\*\*/?|[*?])", Path(pattern).as_posix())
    return "(?s:" + "".join(wildcards.get(part) or re.escape(part) for part in parts) + "(?:/.*)?)"
