# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""From the hosts' GPU records to findings, at one moment. Pure."""

import collections
from collections.abc import Mapping

from seatrial.acceptance.hosts.health.against_peers import against_peers
from seatrial.acceptance.hosts.health.aspects import COOL, REPLACE, RESET, Aspect, Graded, rows_of
from seatrial.acceptance.hosts.health.record import Health
from seatrial.base.console import some
from seatrial.results.findings import Component, Finding
from seatrial.results.result import FAIL, WARN, Check

_NONE_IS_HEALTHY = {
    "recovery": Aspect("recovery action", FAIL, "its driver asks for {}", "Drain the host, and do that."),
    "remap_failed": Aspect("row remapping", FAIL, "it failed to remap bad memory", REPLACE),
    "remap_pending": Aspect("row remapping", FAIL, "bad memory waits to be remapped", RESET),
    "uncorrected_errors": Aspect(
        "ECC errors", FAIL, "{} uncorrected ECC errors", f"{RESET} Replace it if they return."
    ),
    "fabric_fault": Aspect("fabric state", FAIL, "{}", "Restart nvidia-fabricmanager, and read its log."),
    "alarms": Aspect("", FAIL, "{}", "Drain the host, and see its maker's tool."),
    "warnings": Aspect("", WARN, "{}", "See its maker's tool."),
    "throttled": Aspect("throttling", WARN, "throttled by {}", COOL),
    "processes": Aspect(
        "leftover processes", WARN, "it is in use by the processes {}", "End them, if no job owns them."
    ),
    "logged_faults": Aspect("past faults", WARN, "the kernel's log has {}", "Reset it, unless that was done since."),
}
CORRECTED = Aspect("ECC errors", FAIL, "{:,} corrected ECC errors", REPLACE)
_HELD = Aspect(
    "", FAIL, "{:.0%} of its memory is held, and no process is listed", "Look for its holder on the host, or reset it."
)
_MOST_CORRECTED = 20_000_000  # As in Azure's health checks.


def judge_health(hosts: Mapping[str, Health]) -> list[Check]:
    graded, unknown = faults_of(hosts)
    for host, health in hosts.items():
        graded += [_HELD.of(host, gpu, gpu.held_share, "none") for gpu in health.gpus if gpu.is_held_by_nobody]
    sources = some(dict.fromkeys(health.source for health in hosts.values()))
    count = sum(len(health.gpus) for health in hosts.values())
    return rows_of("gpu health", graded, unknown, f"{count} GPUs have no fault in what {sources} reports")


def faults_of(hosts: Mapping[str, Health]) -> tuple[list[Graded], list[str]]:
    """The findings, and the aspects that could not be judged."""
    graded, unknown = [], []
    by_model = collections.defaultdict(list)
    for host, health in hosts.items():
        if health.error:
            measured = f"{health.source} gave no usable answer ({health.error})"
            action = "If it has GPUs, reload their driver."
            graded.append((WARN, Finding(Component.HOST, host, measured, "one", action, [host])))
        for gpu in health.gpus:
            if gpu.lost:
                graded.append(Aspect("", FAIL, "{}", RESET).of(host, gpu, gpu.lost, "it to answer"))
                continue
            by_model[gpu.model].append((host, gpu))
            unknown += gpu.parts_unknown
            for field, aspect in _NONE_IS_HEALTHY.items():
                unknown += [aspect.name] if (value := getattr(gpu, field)) is None else []
                # A waiver may name one Xid, so each is a finding of its own.
                values = value if field == "logged_faults" else [value]
                graded += [aspect.of(host, gpu, each, "none") for each in values or () if each]
            if (gpu.corrected_errors or 0) > _MOST_CORRECTED:
                graded.append(CORRECTED.of(host, gpu, gpu.corrected_errors, f"at most {_MOST_CORRECTED:,}"))
    for peers in by_model.values():
        graded += against_peers(peers, unknown)
    if len(by_model) > 1:
        models = (f"{model} on {some(dict.fromkeys(host for host, _ in each), 3)}" for model, each in by_model.items())
        action = "Each is judged within its kind, but a job across them runs at the speed of the slowest."
        graded.append((WARN, Finding(Component.FLEET, "the GPUs", some(models), "one model", action)))
    return graded, unknown
