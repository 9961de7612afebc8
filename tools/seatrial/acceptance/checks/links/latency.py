# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The paths' latency against a contract's. Without one, a path is only compared with its peers. Pure."""

import statistics

from seatrial.acceptance.checks.links.suspects import Suspects
from seatrial.acceptance.checks.links.switches import part_of
from seatrial.acceptance.judging.evidence import Evidence, Judgement, hosts_of
from seatrial.results.findings import WHOLE_CLUSTER, Component, Finding, judged


def judge_latency(evidence: Evidence, suspects: Suspects) -> list[Judgement]:
    """The median path must be within it, and so must each rank with its quickest partner."""
    delays = {
        rank: [1e6 * exchange.delay for exchange, _ in graded if not exchange.failure]
        for rank, graded in suspects.of_rank.items()
    }
    quickest, most = {rank: min(own) for rank, own in delays.items() if own}, evidence.contract.latency
    if not (most and quickest):
        return []
    usual, expected = statistics.median(each for own in delays.values() for each in own), f"at most {most:g} us"
    by_host = {rank.host: round(quickest[rank], 1) for rank in sorted(quickest, key=quickest.__getitem__)}
    findings, passed = [], [rank for rank, delay in quickest.items() if max(delay, usual) <= most]
    if usual > most:
        action = "No host stands out, so look at the switches, and at the hosts' power-saving states."
        findings = [
            Finding(Component.FLEET, "the median path", f"{usual:.3g} us", expected, action, [], [*by_host][:2])
        ]
    else:
        lagging = [rank for rank, delay in quickest.items() if delay > most and len(delays[rank]) > 1]
        for host in hosts_of(lagging):
            measured, action = f"{by_host[host]:.3g} us with its quickest partner", "Check its NIC and its cable."
            findings.append(
                Finding(Component.NIC, part_of(evidence, lagging, host), measured, expected, action, [host])
            )
    terms = {"latency": by_host | {WHOLE_CLUSTER: round(usual, 1)}}
    return [Judgement(judged("latency", findings, f"the median path takes {usual:.3g} us", terms=terms), passed)]
