# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Feeds a tracker from a thread, so that an outage never reaches training."""

import collections
import os
import re
import threading
import time
import urllib.request
from collections.abc import Callable
from typing import Any, Protocol

from seatrial.base.console import tell
from seatrial.base.secrets import redact
from seatrial.results.metrics import Row
from seatrial.results.result import PASS, WARN, Check

_FLUSH_SECONDS = 5.0
_CLOSE_SECONDS = 60.0
_CLOSE_SECONDS_IN_OUTAGE = 5.0
_MAX_WAITING_ROWS = 100_000
_ROWS_PER_CALL = 200


class Tracker(Protocol):
    name: str
    location: str
    url: str

    def start(self, run_name: str, parameters: dict[str, Any], run_id: str | None) -> str:
        """Begin a run, or continue `run_id`. Returns the run's id."""

    def log(self, rows: list[Row]) -> None: ...

    def finish(self, verdict: str, model: Any) -> None: ...


def _mind_proxy(url: str) -> str:
    """A proxy cannot reach this host's loopback, so calls to it go direct. Any other gets a remark for its errors."""
    scheme, _, rest = url.partition("://")
    host = re.split(r":\d*(?:/|$)|/", rest.rpartition("@")[2])[0].strip("[]")
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(scheme) or proxies.get("all") if scheme in ("http", "https") else None
    if not proxy or urllib.request.proxy_bypass(host):
        return ""
    if host in ("localhost", "::1") or re.fullmatch(r"127(\.\d+){3}", host):
        os.environ["no_proxy"] = ",".join(filter(None, (proxies.get("no"), host)))
        return ""
    return f"; calls go through {scheme}_proxy={redact(proxy)}, unless you add {host} to no_proxy"


class BackgroundTracker:
    def __init__(
        self,
        tracker: Tracker,
        run_name: str,
        parameters: dict[str, Any],
        run_id: str | None,
        remember_id: Callable[[str], None],
    ) -> None:
        self._tracker = tracker
        self._proxy_remark = _mind_proxy(tracker.url)
        self._start: Callable[[], None] = lambda: remember_id(tracker.start(run_name, parameters, run_id))
        self._started = False
        self._rows: collections.deque[Row] = collections.deque()
        self._dropped = 0
        self._error: str | None = None
        self._had_outage = False
        self._ending: tuple[str, Any] | None = None
        self._finished = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._work, name=tracker.name, daemon=True)
        self._thread.start()

    def record(self, row: Row) -> None:
        if len(self._rows) < _MAX_WAITING_ROWS:
            self._rows.append(row)
        else:
            self._dropped += 1

    def close(self, verdict: str, model: Any = None, seconds: float = _CLOSE_SECONDS) -> Check:
        self._ending = (verdict, model)
        self._wake.set()
        began = time.monotonic()
        while self._thread.is_alive():
            if time.monotonic() - began > (min(seconds, _CLOSE_SECONDS_IN_OUTAGE) if self._error else seconds):
                break
            self._thread.join(0.1)
        name, location = self._tracker.name, self._tracker.location
        if not self._finished or self._dropped:
            cause = self._error or (
                "its queue overflowed" if self._dropped else f"no answer in time{self._proxy_remark}"
            )
            return Check(name, WARN, f"{location} lacks part of this run ({cause}); metrics.jsonl has all of it")
        if self._had_outage:
            return Check(name, WARN, f"{location} was down for a while, and has caught up")
        return Check(name, PASS, f"logged to {location}")

    def _work(self) -> None:
        while True:
            ending = self._ending
            try:
                self._send(ending)
                self._error = None
            except Exception as error:  # Whatever a tracker raises, training goes on.
                cause = redact(" ".join(str(error).split()))[:300] + self._proxy_remark
                if not self._error:
                    where = redact(self._tracker.location)
                    tell(f"warning: cannot log to {self._tracker.name} at {where}: {cause}. Training goes on.")
                self._error, self._had_outage = cause or type(error).__name__, True
            if ending:
                return
            self._wake.wait(_FLUSH_SECONDS)

    def _send(self, ending: tuple[str, Any] | None) -> None:
        if not self._started:
            self._start()
            self._started = True
        while count := min(len(self._rows), _ROWS_PER_CALL):
            self._tracker.log([self._rows[index] for index in range(count)])
            self._error = None
            for _ in range(count):
                self._rows.popleft()
        if ending:
            self._tracker.finish(*ending)
            self._finished = True
