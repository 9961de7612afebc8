# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Whose fault a wrong value, a crash or a hang is."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from seatrial.acceptance.judging.evidence import Evidence, Judgement, Outcome, hosts_of
from seatrial.acceptance.measurements import Rank, Ranks
from seatrial.base.console import some
from seatrial.protocol import Failed
from seatrial.results.findings import Component, Finding, judged
from seatrial.results.result import WARN

TO_FINISH = "it to finish"


def cause_of(failure: Failed) -> str:
    return failure.message.partition("\n")[0].rstrip(".")[:600]


def blame_each(
    evidence: Evidence, faults: Mapping[Rank, str], among: Iterable[Rank], expected: str, action: str
) -> list[Finding]:
    """For faults of ranks that ran alone. If all of several hosts do the same wrong, it is no host's fault."""
    hosts = hosts_of(faults)
    if len(hosts) > 1 and faults.keys() >= set(among):
        advice = "All do it, so suspect the software or its settings."
        return [Finding(Component.FLEET, "every rank", next(iter(faults.values())), expected, advice, [], hosts[:2])]
    part = Component.HOST if evidence.on_cpu else Component.DEVICE
    return [
        Finding(part, evidence.name(rank), what, expected, action, [rank.host], local_ranks=[rank.local_rank])
        for rank, what in faults.items()
    ]


def blame_origins(
    evidence: Evidence, origins: Sequence[Rank], group: Ranks, measured: str, expected: str
) -> list[Finding]:
    """For a fault that showed in a group, and began at `origins`. None or all of them means that nobody is named."""
    if 0 < len(origins) < len(group):
        subject, action = some(map(evidence.name, origins)), "Drain the host, and test its devices and NICs."
        hosts = hosts_of(origins)
        local_ranks = [rank.local_rank for rank in origins] if len(hosts) == 1 else []
        return [Finding(Component.HOST, subject, measured, expected, action, hosts, local_ranks=local_ranks)]
    action = "No one rank is its origin, so suspect the software or the fabric."
    return [Finding(Component.FLEET, f"all {len(group)} ranks", measured, expected, action)]


def happened_once(name: str, events: Sequence[Finding], *, is_each_its_own: bool = False) -> list[Judgement]:
    """A warning that excludes nobody. Events in which no other host had a hand can add up over a burn-in."""
    action = "It was not seen again, so nobody is blamed. See ranks.log, and the kernel's log."
    findings = [
        Finding(each.component, each.subject, each.measured, each.expected, action, [], [*each.hosts, *each.involved])
        for each in events
    ]
    data = {"suspects": list(dict.fromkeys(host for each in events for host in each.hosts))} if is_each_its_own else {}
    return [Judgement(judged(f"{name} once", findings, "", WARN, None, None, **data))] if findings else []


def judge_apart(
    evidence: Evidence,
    name: str,
    outcomes: Sequence[Outcome[Any]],
    wrong: Mapping[Rank, str] | None = None,
    findings: Sequence[Finding] = (),
    good: str = "",
) -> list[Judgement]:
    """For groups that each lie inside one host. `findings` tell of the `wrong` ranks, or of all if those are none.

    A wrong value needs no repeat here, since no other host had a hand in it. A crash or a hang does.
    """
    causes = collections.defaultdict(list)
    for outcome in outcomes:
        if outcome.failure:
            causes[outcome.ranks[0]].append(cause_of(outcome.failure))
    repeated = {rank: f"{each[-1]} ({len(each)} times)" for rank, each in causes.items() if len(each) > 1}
    is_everywhere = set(hosts_of(repeated)) >= {outcome.ranks[0].host for outcome in outcomes}
    tried = repeated if is_everywhere else (outcome.ranks[0] for outcome in outcomes)
    failures = blame_each(evidence, repeated, tried, TO_FINISH, "Look at ranks.log and at the host's kernel log.")
    once = [
        Finding(Component.HOST, evidence.name(rank), each[0], TO_FINISH, "", [rank.host])
        for rank, each in causes.items()
        if len(each) == 1
    ]
    failed = {*repeated, *(wrong or ())}
    passed = {rank for each in outcomes if each.readings and each.ranks[0] not in failed for rank in each.ranks}
    row = Judgement(judged(name, [*failures, *findings], good), passed if wrong or not findings else ())
    return [row, *happened_once(name, once, is_each_its_own=True)]


def for_whole_hosts(evidence: Evidence, judgements: Iterable[Judgement]) -> list[Judgement]:
    """Where each host's first rank has answered for it."""
    return [
        replace(
            each,
            passed=evidence.ranks_of(hosts_of(each.passed)),
            unjudged={rank: why for first, why in each.unjudged.items() for rank in evidence.ranks_of([first.host])},
        )
        for each in judgements
    ]
