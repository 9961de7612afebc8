# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The verdict of a script that keeps a `History` without `start_run`. It follows from how the script exits."""

import atexit
import dis
import os
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from seatrial.base import status
from seatrial.base.errors import Failure
from seatrial.distributed import runtime
from seatrial.distributed.failures import as_failure, failure_of_exit
from seatrial.protocol import FolderOpened
from seatrial.results.folder import described_result, earlier_verdict, set_result_aside
from seatrial.results.result import PASS, Check

_wanted = True
_folders: list[Path] = []
_exit_codes: list[Any] = []


def stand_down() -> None:
    """A run gives its own verdict."""
    global _wanted
    _wanted = False


def name_folder(folder: Path) -> bool:
    """Tell the launcher where its verdict belongs. False if none listens."""
    return _wanted and runtime.own_rank() == 0 and status.report(FolderOpened(str(_home(folder.resolve()))))


def leave_at_exit(folder: Path) -> None:
    """Call on rank 0, as the first row is written."""
    folder = folder.resolve()
    if not _wanted or folder in _folders:
        return
    if runtime.is_set_up():  # Outside a job, rows may be added to a folder whose verdict stands.
        set_result_aside(_home(folder))
    if not _folders:
        _note_exit_codes()
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        atexit.register(_conclude, next(filter(_is_script, frames), None), os.getpid())
    _folders.append(folder)


def _home(folder: Path) -> Path:
    """A result.json of the script's own is left alone."""
    foreign = (folder / "result.json").exists() and earlier_verdict(folder) is None
    return folder / "seatrial" if foreign else folder


def _note_exit_codes() -> None:
    """Python tells an exit handler of an uncaught exception, but not of the exit code."""
    leave = sys.exit

    def noting(code: Any = None, /) -> NoReturn:
        _exit_codes.append(code)
        leave(code)

    sys.exit = noting


def _is_script(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"


def _ran_to_its_end(script: FrameType) -> bool:
    return dis.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN")


def _conclude(script: FrameType | None, process: int) -> None:
    # A launcher knows how every rank ended, so it is the better judge.
    if not _wanted or os.getpid() != process or name_folder(_folders[0]):
        return
    if script and _ran_to_its_end(script):
        failure = None
    elif error := getattr(sys, "last_value", None):
        failure = Failure(f"the script raised {error!r}") if isinstance(error, Exception) else as_failure(error)
    elif _exit_codes:
        failure = failure_of_exit(_exit_codes[-1])
    else:
        return  # `raise SystemExit` keeps its code to itself, and no verdict is better than a wrong one.
    for folder in filter(Path.is_dir, _folders):
        result = described_result(home := _home(folder), Path(sys.argv[0]).stem)
        if failure:
            result.add_failure(failure)
        else:
            result.checks.append(Check("exit", PASS, "the script ended without an error on rank 0"))
        try:
            set_result_aside(home)
            result.write(home)
        except Failure as unwritten:
            status.print_failure(unwritten)
