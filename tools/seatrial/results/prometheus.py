# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Live metrics for Prometheus: served on a port, or written for node-exporter."""

import math
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from seatrial.base.console import tell
from seatrial.base.errors import Failure, UsageError
from seatrial.base.files import atomic_writer
from seatrial.cluster.ranks import LOOPBACK
from seatrial.results.metrics import Row, numbers_in, ranks_in

_TEXTFILE_SECONDS = 2.0
_LAST_SCRAPE_SECONDS = 6.0


def write_textfile(registry: CollectorRegistry, path: Path) -> None:
    with atomic_writer(path) as stream:
        os.fchmod(stream.fileno(), 0o644)  # node-exporter is another user, and PBS's umask is 077.
        stream.write(generate_latest(registry))


class Exporter(Collector):
    def __init__(self, case: str, run: str, hosts: list[str], port: int | None, textfile: Path | None) -> None:
        self._labels = {"case": case, "run": run}
        self._hosts = hosts
        self._textfile = textfile
        self._row: Row = {"time": time.time(), "step": 0}
        self._vitals: dict[str, list[float]] = {}
        self._ended = threading.Event()
        self._scraped = threading.Event()
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        self._serving = port is not None
        if port is not None:
            # It asks for no password, so a run that needs no network offers it to none.
            address = os.environ.get("SEATRIAL_METRICS_ADDRESS") or (LOOPBACK if len(set(hosts)) == 1 else "0.0.0.0")
            try:
                start_http_server(port, address, self._registry)
            except OSError as error:
                cause = f"port {port} of {address}: {error.strerror}"
                raise UsageError(f"cannot serve metrics on {cause}. Choose another.") from None
        if textfile:
            write_textfile(self._registry, textfile)
            self._writer = threading.Thread(target=self._keep_writing, args=(textfile,), daemon=True)
            self._writer.start()

    def record(self, row: Row, vitals: dict[str, list[float]] | None = None) -> None:
        self._row, self._vitals = row, vitals or {}

    def close(self, *, nonfinite: bool) -> None:
        if nonfinite:
            self._row = self._row | {"loss": math.nan}
        was_scraped = self._serving and self._scraped.is_set()
        self._scraped.clear()
        self._ended.set()
        if self._textfile:
            self._writer.join(_TEXTFILE_SECONDS)
        elif nonfinite and was_scraped:  # The alert needs one scrape after the fault.
            self._scraped.wait(_LAST_SCRAPE_SECONDS)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        row = self._row
        values = numbers_in(row) | {"running": float(not self._ended.is_set()), "ranks": len(self._hosts)}
        values["last_update_timestamp_seconds"] = values.pop("time")
        for name, value in values.items():
            gauge = GaugeMetricFamily("seatrial_" + re.sub(r"\W", "_", name), name, labels=list(self._labels))
            gauge.add_metric(list(self._labels.values()), value)
            yield gauge
        for column, name in enumerate(("rank_step_seconds", "rank_data_seconds")):
            gauge = GaugeMetricFamily(f"seatrial_{name}", name, labels=[*self._labels, "rank", "host"])
            for rank, seconds in ranks_in(row).items():
                gauge.add_metric([*self._labels.values(), str(rank), self._hosts[rank]], seconds[column])
            yield gauge
        for name, by_rank in self._vitals.items():
            gauge = GaugeMetricFamily(f"seatrial_{name}", name, labels=[*self._labels, "rank", "host"])
            for rank, value in ((rank, value) for rank, value in enumerate(by_rank) if not math.isnan(value)):
                gauge.add_metric([*self._labels.values(), str(rank), self._hosts[rank]], value)
            yield gauge
        self._scraped.set()

    def _keep_writing(self, path: Path) -> None:
        ended = warned = False
        while not ended:
            ended = self._ended.wait(_TEXTFILE_SECONDS)
            try:
                write_textfile(self._registry, path)
            except Failure as failure:
                if not warned:
                    tell(f"warning: {failure} Training goes on.")
                warned = True
