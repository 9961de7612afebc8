# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The step that ends or requeues a job whose launcher has lost its host."""

import contextlib
import subprocess
import threading
from collections.abc import Iterator

from seatrial.base.console import tell
from seatrial.cluster.schedulers import Scheduler
from seatrial.launch.command import Line
from seatrial.launch.process import started


@contextlib.contextmanager
def guarded(scheduler: Scheduler, line: Line) -> Iterator[None]:
    is_dismissed = threading.Event()

    def warn_if_refused() -> None:
        assert guard.stdout is not None
        with guard.stdout as output:
            refusal = scheduler.refusal_in(output.read(), has_ended=True)
        if refusal and not is_dismissed.is_set():
            tell(f"warning: if this host is lost, the job may idle until its time limit. {refusal}")

    with started(
        line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as guard:
        threading.Thread(target=warn_if_refused, name="guard", daemon=True).start()
        try:
            yield
        finally:
            is_dismissed.set()
