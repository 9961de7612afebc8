# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""NCCL's log, which alone names its transport and the cause of its errors."""

import contextlib
import os
import re
import socket
from pathlib import Path

_QUOTED_WARNINGS, _KEPT = 2, 4


class NcclLog:
    """It is `own`, unless the user has named a file. Make it before NCCL's first call."""

    def __init__(self, own: Path) -> None:
        env = os.environ
        self._is_ours = not env.get("NCCL_DEBUG_FILE")
        if self._is_ours:
            env["NCCL_DEBUG_FILE"] = str(own).replace("%", "%%")
        if not env.get("NCCL_DEBUG") or (self._is_ours and env["NCCL_DEBUG"].upper() != "TRACE"):
            env["NCCL_DEBUG"] = "INFO"
        fields = {"%%": "%", "%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid())}
        self.path = Path(re.sub("%[%hp]", lambda field: fields[field[0]], env["NCCL_DEBUG_FILE"]))

    def make_room(self) -> None:
        """Each process starts the file anew, so one that has warnings moves aside. The first few and the last stay."""
        with contextlib.suppress(OSError):  # NCCL then writes to the ranks' output.
            if self._is_ours:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                if self.last_warnings():
                    *first, last = (self.path.with_suffix(f".earlier-{number}.log") for number in range(1, _KEPT + 1))
                    self.path.rename(next((each for each in first if not each.exists()), last))
                self.path.unlink(missing_ok=True)

    def text(self) -> str:
        with contextlib.suppress(OSError):
            return self.path.read_text(errors="replace")
        return ""

    def last_warnings(self) -> str:
        warnings = dict.fromkeys(line.strip()[:200] for line in re.findall("NCCL WARN (.+)", self.text()))
        return "; ".join(list(warnings)[-_QUOTED_WARNINGS:])
