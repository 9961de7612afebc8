# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Preemption: a signal only sets a flag, and the ranks agree on the step at which to stop."""

import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor

from seatrial.base.signals import STOP_SIGNALS, catch_unless_ignored
from seatrial.distributed.runtime import reduced

_SECONDS_BETWEEN_VOTES = 0.5
# One Ctrl-C may arrive twice, from the terminal and from a launcher. A later one means: stop at once.
_ECHO_SECONDS = 1.0


Ballot = tuple[int, float]
"""The signal that a rank has received, or 0, and the seconds since its last vote."""


def _greatest(ballots: list[Ballot]) -> Ballot:
    return max(number for number, _ in ballots), max(seconds for _, seconds in ballots)


class StopVote:
    def __init__(self) -> None:
        self.agreed: int | None = None
        """The signal, once all ranks know of it."""
        self._received, self._received_at = 0, 0.0
        self._calls, self._calls_between = 0, 1
        self._last_vote = time.monotonic()
        self._open_vote: tuple[Future[Ballot], int] | None = None
        self._voter = ThreadPoolExecutor(1, "stop vote")
        self._earlier_handlers = catch_unless_ignored(STOP_SIGNALS, self._note)

    def __call__(self, *, may_wait: bool = True) -> bool:
        """Call on every rank after each step. Quick steps vote less often, since a vote is a collective.

        Unless the ranks `may_wait` for one another, a vote is counted one step later, when it has long arrived.
        """
        self._calls += 1
        self.count()
        if self.agreed is None and self._calls >= self._calls_between:
            now = time.monotonic()
            voting = self._voter.submit(reduced, _greatest, (self._received, now - self._last_vote), "stop vote")
            self._open_vote, self._calls, self._last_vote = (voting, self._calls), 0, now
            if may_wait:
                self.count()
        return self.agreed is not None

    def count(self) -> None:
        """The open vote, if there is one."""
        if self._open_vote:
            (voting, calls), self._open_vote = self._open_vote, None
            number, seconds = voting.result()
            fitting = int(calls * _SECONDS_BETWEEN_VOTES / max(seconds, 1e-6))
            self._calls_between = max(1, min(fitting, 2 * calls))
            self.agreed = number or None

    def close(self) -> None:
        """Give the signals back to whoever handled them before."""
        self._voter.shutdown(wait=False)
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _frame: object) -> None:
        if not self._received:
            self._received, self._received_at = number, time.monotonic()
        elif number == self._received == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
