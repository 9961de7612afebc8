# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The verdict of `accept` or `doctor`, for node-exporter's textfile collector."""

import time
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge

from seatrial.results.findings import charts_of, excused_of, findings_of
from seatrial.results.prometheus import write_textfile
from seatrial.results.result import FAIL, PASS, Result


def write_gauges(result: Result, path: Path) -> None:
    registry = CollectorRegistry()

    def gauge(name: str, about: str, *labels: str) -> Gauge:
        return Gauge(f"seatrial_check_{name}", about, ["command", *labels], registry=registry)

    command, guilty = result.case, set(result.guilty())
    gauge("passed", "whether the verdict is PASS").labels(command).set(result.verdict == PASS)
    gauge("failed", "whether the verdict is FAIL").labels(command).set(result.verdict == FAIL)
    gauge("timestamp_seconds", "when the verdict was reached").labels(command).set(time.time())
    at_fault = gauge("host_failed", "whether the host is at fault", "host")
    for host in dict.fromkeys([*result.topology.get("hosts", ()), *guilty]):
        at_fault.labels(command, host).set(host in guilty)
    findings = gauge("findings", "how many there are", "check", "status")
    measures = gauge("measure", "a host's figure, by its slowest rank", "host", "measure")
    for check in result.checks:
        for status, found in ((check.status, findings_of(check)), ("EXCUSED", excused_of(check))):
            if found:
                findings.labels(command, check.name, status).set(len(found))
        for name, chart in charts_of(check).items():
            for host, value in chart.values.items():
                measures.labels(command, host, name).set(value)
    write_textfile(registry, path)
