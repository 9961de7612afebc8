# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Findings that come from comparing hosts. Pure."""

import collections
import statistics
from collections.abc import Callable

from seatrial.acceptance.hosts.facts import Facts
from seatrial.base.console import some
from seatrial.cluster.hostlist import short_name
from seatrial.cluster.network import is_loopback
from seatrial.results.result import FAIL, PASS, SKIP, WARN, Check

TOPICS = ("names", "port", "same software", "NCCL settings", "shared folder", "clocks")
_SET_BY_HOST = {"NCCL_HOSTID", "NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA"}
_SKEW_WARNING, _SKEW_FAILURE = 2.0, 60.0


def judge_across(
    facts: dict[str, Facts], port: int, *, sharing_expected: bool = True, launched_from: str = ""
) -> list[Check]:
    """The first host is the one that the others tried to reach."""
    return [
        _names(facts),
        _port(facts, port),
        _sameness(facts),
        _nccl_settings(facts),
        _shared_folder(facts, sharing_expected, launched_from),
        _clocks(facts),
    ]


def _names(facts: dict[str, Facts]) -> Check:
    # A name that not even its own host knows is that host's fault, whoever else looks it up.
    unknown = {host for host, own in facts.items() if own.get("addresses", {}).get(host, "") is None}
    wrong = [
        (name if name in unknown else host, f"{host} maps {name} to {address or 'nothing'}")
        for host, own in facts.items()
        for name, address in own.get("addresses", {}).items()
        if (is_loopback(address) if address else not _needs_no_name(facts.get(name, own)))
    ]
    fix = "Correct /etc/hosts or DNS there. Until then, other programs need GLOO_SOCKET_IFNAME set."
    detail = f"{some(text for _, text in wrong)}. {fix}" if wrong else "all resolve, and none to loopback"
    if not wrong and (nameless := [host for host, own in facts.items() if _needs_no_name(own)]):
        detail = f"the scheduler has the addresses of {some(nameless)}, whose names do not resolve"
    return Check.of("names", not wrong, detail, (host for host, _ in wrong))


def _needs_no_name(facts: Facts) -> bool:
    return "listed_address" in facts


def _port(facts: dict[str, Facts], port: int) -> Check:
    master, *others = facts
    if error := facts[master].get("listen_error"):
        return Check(
            "port", FAIL, f"{master} cannot listen on port {port} ({error}). Set another MASTER_PORT.", [master]
        )
    cut_off = [host for host in others if "clock_offset" not in facts[host]]
    if not cut_off:
        return Check("port", PASS, f"every host reaches {master}:{port}")
    cause = facts[cut_off[0]].get("port_error", "no answer")
    detail = (
        f"{some(cut_off)} cannot reach {master}:{port} ({cause}). Allow all TCP between the hosts, in the firewall or"
        " security group."
    )
    if cut_off == others:  # If nobody gets through, it is the master's fault; or that of either, among two.
        cut_off = list(facts) if len(others) == 1 else [master]
    return Check("port", FAIL, detail, cut_off)


def _sameness(facts: dict[str, Facts]) -> Check:
    traits: dict[str, Callable[[Facts], object]] = {
        "Python": lambda own: own["python"],
        "torch": lambda own: own["stack"].get("torch"),
        "torchvision": lambda own: own["stack"].get("torchvision"),
        "device count": lambda own: len(own["stack"].get("devices", ())),
        "driver": lambda own: (own["gpu_health"] or {}).get("driver"),
    }
    odd, guilty = [], []
    facts = {host: own for host, own in facts.items() if own["stack"]} or facts
    for trait, read in traits.items():
        usual, count = collections.Counter(map(read, facts.values())).most_common(1)[0]
        differing = [host for host, own in facts.items() if read(own) != usual]
        odd += [f"{host} has {trait} {read(facts[host])}, not {usual}" for host in differing]
        guilty += differing if 2 * count > len(facts) else []
    detail = f"{some(odd)}. Make the hosts alike." if odd else f"the same {', '.join(traits)} everywhere"
    return Check.of("same software", not odd, detail, guilty)


def _nccl_settings(facts: dict[str, Facts]) -> Check:
    odd, guilty = [], []
    for name in sorted({name for own in facts.values() for name in own["nccl_settings"]} - _SET_BY_HOST):
        values = {host: own["nccl_settings"].get(name, "unset") for host, own in facts.items()}
        usual, count = collections.Counter(values.values()).most_common(1)[0]
        differing = [host for host, value in values.items() if value != usual]
        odd += [f"{host} has {name}={values[host]}, not {usual}" for host in differing]
        guilty += differing if 2 * count > len(facts) else []
    if not odd:
        return Check("NCCL settings", PASS, "the same everywhere")
    detail = f"{some(odd)}. Ranks that disagree can hang: compare /etc/nccl.conf and the hosts' profiles."
    return Check("NCCL settings", WARN, detail, list(dict.fromkeys(guilty)))


def _shared_folder(facts: dict[str, Facts], expected: bool, launched_from: str) -> Check:
    blind = [host for host, own in facts.items() if not own["sees_marker"]]
    if not blind:
        return Check("shared folder", PASS, "every host sees a new file in the working folder")
    detail = (
        f"{some(blind)} cannot see a new file in the working folder, so no job can resume from it. Run from a shared"
        " file system."
    )
    # If only the host that made the file sees it, the odd one out may be that host.
    is_witnessed = any(host not in blind and short_name(host) != short_name(launched_from) for host in facts)
    return Check("shared folder", FAIL if expected else WARN, detail, blind if is_witnessed else [])


def _clocks(facts: dict[str, Facts]) -> Check:
    offsets = {host: own["clock_offset"] for host, own in facts.items() if "clock_offset" in own}
    if len(offsets) < 2:
        return Check("clocks", SKIP, "they are compared over the rendezvous port, which no host reached")
    usual = min(statistics.median_low(offsets.values()), statistics.median_high(offsets.values()), key=abs)
    skewed = {host: offset - usual for host, offset in offsets.items() if abs(offset - usual) > _SKEW_WARNING}
    if not skewed:
        return Check(
            "clocks", PASS, f"within {max(abs(offset - usual) for offset in offsets.values()):.3f} s of each other"
        )
    detail = (
        f"{some(f'{host} is {offset:+.0f} s off' for host, offset in skewed.items())}. Start chrony or another NTP"
        " client."
    )
    return Check("clocks", FAIL if max(map(abs, skewed.values())) > _SKEW_FAILURE else WARN, detail, list(skewed))
