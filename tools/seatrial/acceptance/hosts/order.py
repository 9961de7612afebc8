# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What the hosts are made of, against what was ordered. Pure."""

import collections
from typing import Any

from seatrial.acceptance.hosts.devices import Describe, Device
from seatrial.acceptance.hosts.facts import Facts
from seatrial.acceptance.judging.evidence import Evidence, Judgement
from seatrial.results.findings import WHOLE_CLUSTER, Component, Finding, judged
from seatrial.spec.contract import Contract
from seatrial.spec.terms import SURVEY, TERMS

_ACTION = "Have it brought up to the order."


def judge_order(evidence: Evidence, facts: dict[str, Facts]) -> list[Judgement]:
    stated = {key: value for key, value in evidence.contract.stated().items() if TERMS[key].check == SURVEY}
    devices = collections.defaultdict(list)
    for rank, device in evidence.readings(Describe).items():
        devices[rank.host].append(device)
    if not (stated and devices):
        return []
    found = {host: _made_of(own, facts.get(host), evidence.contract) for host, own in devices.items()}
    found[WHOLE_CLUSTER] = {"hosts": [len(evidence.all_hosts)]}
    terms, findings, not_passed = {}, [], set[str]()
    for key, wanted in stated.items():
        term = TERMS[key]
        values = {host: term.worst(wanted, own[key]) for host, own in found.items() if own.get(key)}
        short = [host for host, value in values.items() if not term.is_met(wanted, value)]
        if values:
            terms[key] = values
        if values and key != "hosts":
            not_passed.update(short, devices.keys() - values.keys())
        is_shared = key == "hosts" or len(short) == len(values) > 1
        for host in short[:1] if is_shared else short:
            measured, expected = f"{key} is {term.text(values[host])}", term.demand(wanted)
            if is_shared:
                subject = "the job" if key == "hosts" else "every host"
                findings.append(Finding(Component.FLEET, subject, measured, expected, _ACTION))
            else:
                findings.append(Finding(Component.HOST, host, measured, expected, _ACTION, [host]))
    row = judged("order", findings, "the hosts are made as they were ordered", terms=terms)
    return [Judgement(row, evidence.ranks_of(host for host in devices if host not in not_passed))]


def _made_of(devices: list[Device], facts: Facts | None, contract: Contract) -> dict[str, list[Any]]:
    """All that a host has for each key. What it does not tell is left out."""
    first, accelerators = devices[0], [each for each in devices if not each.on_cpu]
    # A scheduler may show each rank its own device only.
    count = max(first.visible, len({each.identity for each in accelerators})) if accelerators else 0
    nics = sorted(first.nics, key=lambda nic: -(nic.line_rate or 0))[: contract.nics_per_host]
    found: dict[str, list[Any]] = {
        "devices_per_host": [count],
        "device_model": [each.name for each in devices],
        "device_memory": [round(each.memory / 1e9, 1) for each in accelerators],
        "nics_per_host": [len(first.nics)],
        "nic_rate": [nic.line_rate and 8 * nic.line_rate for nic in nics],
        "versions.nic_firmware": [nic.firmware for nic in nics],
        "versions.driver": [facts and (facts["gpu_health"] or {}).get("driver")],
        "versions.kernel": [facts and facts["hardware"].get("kernel")],
        **{f"versions.{name}": [version] for name, version in first.versions.items()},
    }
    return {key: values for key, values in found.items() if None not in values and "" not in values}
