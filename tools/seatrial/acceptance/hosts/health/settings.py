# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""GPUs against their own defaults. What is set alike on all of them has no outlier to show it. Pure."""

from collections.abc import Mapping
from dataclasses import replace

from seatrial.acceptance.hosts.health.aspects import Aspect, Graded, rows_of
from seatrial.acceptance.hosts.health.record import Health
from seatrial.results.findings import Component, Finding
from seatrial.results.result import SKIP, Check

_NAME = "gpu settings"
_SHARE_OF_DEFAULT_POWER = 0.9
_FOR_A_CAP = "Raise it with nvidia-smi -pl. If the cap is meant, state it as power_limit in --expect."


def judge_settings(hosts: Mapping[str, Health], least_watts: float | None, status: str) -> list[Check]:
    gpus = [(host, gpu) for host, health in hosts.items() for gpu in health.gpus if not gpu.lost]
    power = Aspect("power limit", status, "a power limit of {:g} W", _FOR_A_CAP)
    ecc = Aspect("ECC mode", status, "ECC is off", "Turn it on with nvidia-smi -e 1, and reset the GPU.")
    found: dict[Aspect, list[Graded]] = {power: [], ecc: []}
    unknown = []
    for host, gpu in gpus:
        least = least_watts or _SHARE_OF_DEFAULT_POWER * (gpu.default_power_limit or 0)
        if not (least and gpu.power_limit):
            unknown.append(power.name)
        elif gpu.power_limit < least:
            expected = f"at least {least:g}" if least_watts else f"its default of {gpu.default_power_limit:g}"
            found[power].append(power.of(host, gpu, gpu.power_limit, expected))
        if gpu.ecc_on is None or not (gpu.ecc_on or gpu.ecc_by_default):  # Some cards are sold without.
            unknown.append(ecc.name)
        elif not gpu.ecc_on:
            found[ecc].append(ecc.of(host, gpu, None, "it on, as by default"))
    if len(unknown) == 2 * len(gpus):
        return [Check(_NAME, SKIP, "no GPU tells its default power limit or has ECC")]
    graded: list[Graded] = []
    for of_aspect in found.values():
        if len(hosts) > 1 and len(of_aspect) == len(gpus):
            first = of_aspect[0][1]
            graded.append((status, Finding(Component.FLEET, "every GPU", first.measured, first.expected, first.action)))
        else:
            graded += of_aspect
    row, *others = rows_of(_NAME, graded, unknown, "no GPU's power is capped, and none has had its ECC turned off")
    if least_watts and power.name not in unknown:
        watts = {host: gpu.power_limit for host, gpu in sorted(gpus, key=lambda each: -(each[1].power_limit or 0))}
        row = replace(row, data=row.data | {"terms": {"power_limit": watts}})
    return [row, *others]
