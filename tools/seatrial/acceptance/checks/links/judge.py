# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""From the exchanges to the rows of the result, with a finding for each NIC that is at fault, or for the fleet."""

import collections
import statistics
from dataclasses import replace

from seatrial.acceptance.checks.links.exchanges import Purpose
from seatrial.acceptance.checks.links.floors import has_rails
from seatrial.acceptance.checks.links.latency import judge_latency
from seatrial.acceptance.checks.links.paths import SHARE_BEYOND_DOUBT, PathJudge, Symptom
from seatrial.acceptance.checks.links.suspects import Graded, Suspects
from seatrial.acceptance.checks.links.switches import findings_of_paths, findings_of_positions, part_of, switch_groups
from seatrial.acceptance.hosts.devices import Describe
from seatrial.acceptance.hosts.judge import for_hosts
from seatrial.acceptance.hosts.nics import judge_nics, judge_resends
from seatrial.acceptance.judging.blame import for_whole_hosts, happened_once, judge_apart
from seatrial.acceptance.judging.evidence import Evidence, Judgement, hosts_of
from seatrial.acceptance.judging.speeds import chart_of
from seatrial.acceptance.measurements import Rank
from seatrial.base.console import some
from seatrial.results.findings import WHOLE_CLUSTER, Component, Finding, judged
from seatrial.results.result import FAIL, PASS, SKIP, Check

_MOST_HOSTS_IN_A_TABLE = 64
_IN_DOUBT = "its paths were slower than its peers', but not beyond doubt"


def judge(evidence: Evidence) -> list[Judgement]:
    suspects = Suspects(evidence)
    if not suspects.graded and len(evidence.hosts) < 2:
        return [Judgement(Check("links", SKIP, "all ranks are on one host"))]
    lasting, paths = suspects.lasting(), suspects.judge
    stayed = {exchange.ranks: symptom for exchange, symptom in lasting}
    passing = [entry for entry in suspects.bad(*Purpose) if entry[1] > stayed.get(entry[0].ranks, Symptom.NONE)]
    # Wrong bits are no pass even once, though once names neither end.
    is_told = any(symptom is Symptom.CORRUPT for _, symptom in lasting)
    corrupt = [] if is_told else [entry for entry in passing if entry[1] is Symptom.CORRUPT]
    of_paths, of_fleet = findings_of_paths(evidence, suspects), _of_fleet(evidence, paths)
    of_positions = findings_of_positions(evidence, suspects)
    action = "It did not come again, so neither end is named. Repeat this with a longer budget."
    findings = [*_of_guilty(evidence, suspects), *of_paths, *of_positions.values(), *of_fleet]
    findings += _of_links(paths, corrupt, action)

    symptoms = [each for proof in (*suspects.guilty.values(), lasting, corrupt) for _, each in proof]
    status = FAIL if max(symptoms, default=Symptom.NONE) >= Symptom.CORRUPT else evidence.slowness
    excused = suspects.bad_positions.keys() - of_positions.keys()
    by_design = {rank for rank in suspects.of_rank if rank.local_rank in excused}.difference(suspects.untrusted)
    spoilt = {rank for exchange, _ in corrupt for rank in exchange.ranks}
    passed = set() if of_fleet else (suspects.trusted | by_design) - spoilt
    for finding in of_paths:
        passed -= set(
            evidence.ranks_of(finding.hosts or (finding.involved if finding.component is Component.LINK else ()))
        )
    doubtful = [
        rank for rank in suspects.unconfirmed() if min(each for _, each in suspects.of_rank[rank]) is Symptom.DOUBTFUL
    ]
    wants_repeat = any(each.hosts for each in of_paths) and all(symptom < Symptom.CORRUPT for _, symptom in lasting)
    row = Judgement(
        _check(evidence, suspects, findings, status), passed, dict.fromkeys(doubtful, _IN_DOUBT), wants_repeat
    )
    broken = _of_links(paths, [entry for entry in passing if entry[1] is Symptom.BROKEN], "")
    others = [*judge_latency(evidence, suspects), *_unjudged(evidence, suspects), *_nics(evidence, suspects)]
    return [row, *happened_once("links", broken), *others]


def _of_guilty(evidence: Evidence, suspects: Suspects) -> list[Finding]:
    by_host = collections.defaultdict(list)
    for rank in suspects.guilty:
        by_host[rank.host].append(rank)
    findings = []
    for host, ranks in by_host.items():
        proof, subject = suspects.guilty[ranks[0]], part_of(evidence, ranks, host)
        measured, expected = suspects.judge.describe(max(proof, key=lambda entry: entry[1])[0])
        witnesses = hosts_of(exchange.partner_of(ranks[0]) for exchange, _ in proof)
        action = f"It is so with {some(witnesses, 3)}, which do better with others."
        action += " Check its NIC, its cable and its switch port."
        local_ranks = sorted(rank.local_rank for rank in ranks)
        findings.append(Finding(Component.NIC, subject, measured, expected, action, [host], witnesses[:2], local_ranks))
    return findings


def _of_links(paths: PathJudge, graded: Graded, action: str) -> list[Finding]:
    return [
        Finding(
            Component.LINK, "the link " + " - ".join(each.hosts), *paths.describe(each), action, [], list(each.hosts)
        )
        for each, _ in graded
    ]


def _of_fleet(evidence: Evidence, paths: PathJudge) -> list[Finding]:
    findings = []
    for kind, standard in paths.standards.items():
        action = "No host stands out, so look at what they share: the switches, the drivers and their settings."
        if standard.all_slow:
            action += " Check GPUDirect, ACS and the IOMMU too." if standard.device.uses_rdma else ""
            declared = f", of the {standard.line_rate:.3g} that the NICs declare" if standard.line_rate else ""
            measured, expected = f"{standard.norm.level:.3g} GB/s at best", f"at least {standard.floor:.3g}{declared}"
        elif standard.both_ways and standard.all_half_duplex:
            measured = f"{standard.both_ways.level:.3g} GB/s while both ways are loaded"
            expected = f"nearly the {standard.norm.level:.3g} of one way alone"
        elif standard.loss > 2 * paths.most_loss:
            measured, expected = f"{standard.loss:.1%} of packets were sent again", f"under {2 * paths.most_loss:.0%}"
        else:
            continue
        subject = "every path" + (f" of the NICs {kind}" if len(paths.standards) > 1 else "")
        findings.append(Finding(Component.FLEET, subject, measured, expected, action, [], evidence.hosts[:4]))
    return findings


def _unjudged(evidence: Evidence, suspects: Suspects) -> list[Judgement]:
    standards, rows = suspects.judge.standards.values(), []
    if margins := [each.norm.margin for each in standards if each.norm.is_coarse]:
        rows.append(
            Check(
                "links noise", SKIP, f"the paths differ so much that only a slowdown of {max(margins):.0%} would show"
            )
        )
    for each in () if evidence.is_quick or evidence.contract.link_bandwidth else standards:
        if not (each.line_rate and each.share_of_one_nic):
            rows.append(
                Check("line rate", SKIP, "the NICs declare none, so only unlike speeds would show. --expect gives one")
            )
        elif each.all_slow or each.share_of_one_nic >= SHARE_BEYOND_DOUBT:
            continue
        elif not each.device.uses_rdma:
            why = f"TCP need not fill these NICs, so only {each.floor:.3g} GB/s of their rate was asked for"
            rows.append(Check("line rate", SKIP, why))
        else:
            why = f"the streams carried {each.share_of_one_nic:.0%} of a NIC's rate, as healthy and slow ones may"
            # Among two hosts every path has both, so no peer shows whether one of them is slow.
            has_peers = len(hosts_of(suspects.of_rank)) > 2
            way_out = f"{why}. Add a third host, or give link_bandwidth in --expect"
            rows.append(Check("line rate", SKIP, why) if has_peers else Check.missing("line rate", way_out))
    if standards and has_rails(evidence) and evidence.any_device.keeps_to_rails:
        rows.append(Check.not_applicable("links across rails", "NCCL_CROSS_NIC=0 says that the rails are not joined"))
    return list(map(Judgement, rows))


def _nics(evidence: Evidence, suspects: Suspects) -> list[Judgement]:
    after = {rank.host: device for rank, device in evidence.readings(Describe).items()}
    asked = for_whole_hosts(evidence, judge_apart(evidence, "NIC counters", evidence.outcomes(Describe)))
    nics = [nic for device in after.values() for nic in device.nics]
    before, partners = {host: evidence.devices[Rank(host)] for host in after}, collections.defaultdict(set)
    for one, other in (exchange.hosts for exchange, _ in suspects.graded):
        partners[one].add(other)
        partners[other].add(one)
    findings = judge_nics(before, after) + judge_resends(before, after, partners)
    check = judged("NICs", findings, "like NICs declare the same rate, and none counted an error", evidence.slowness)
    if after and not nics:
        check = Check.not_applicable("NICs", "the ranks talk over loopback")
    elif not findings and not all(nic.errors or nic.losses or nic.resends for nic in nics):
        check = Check("NICs", SKIP, "their error counters cannot be read")
    return [*(each for each in asked if each.check.status != PASS), for_hosts(evidence, check, after)]


def _check(evidence: Evidence, suspects: Suspects, findings: list[Finding], status: str) -> Check:
    measured, standards = [each for each, _ in suspects.graded if len(each.flows) == 2], suspects.judge.standards
    if not (measured and standards):
        return judged("links", findings, "", status)
    rates = {each.hosts: each.rate for each in reversed(measured)}
    rate, delay = statistics.median(rates.values()), statistics.median(each.delay for each in measured)
    best: dict[Rank, float] = collections.defaultdict(float)
    for exchange in measured:
        for rank in exchange.ranks:
            best[rank] = max(best[rank], exchange.rate)
    floor = min(max(each.least, each.floor or 0) for each in standards.values())
    good, hosts = f"median of {len(rates)} links: {rate:.3g} GB/s, {delay * 1e6:.0f} us", hosts_of(sorted(best))
    if len(hosts) > 2:
        margin = max(each.norm.margin for each in standards.values())
        good += f"; a slowdown of {margin:.0%} against the peers would have shown"
    if ratio := suspects.judge.oversubscription(exchange for exchange, _ in suspects.lasting()):
        good += f"; between switches, an oversubscription of {ratio:.1f} to 1"
    if groups := switch_groups(evidence, suspects):
        good += f"; the measurements show {len(groups)} switch groups"
    chart = chart_of(best, floor)
    check = judged("links", findings, good, status, {"median GB/s": rate}, {"GB/s with its best partner": chart})
    in_use = (flow.rate.value for each in measured if set(check.hosts).isdisjoint(each.hosts) for flow in each.flows)
    data: dict[str, object] = {"slowest": min(in_use, default=None)}
    data |= {"switch_groups": groups} if groups else {}
    terms = {"link_bandwidth": chart.values, "oversubscription": {WHOLE_CLUSTER: ratio or 1.0}}
    data["terms"] = {key: values for key, values in terms.items() if key in evidence.contract.stated()}
    if len(hosts) <= _MOST_HOSTS_IN_A_TABLE:
        delays = {each.hosts: round(each.delay * 1e6, 1) for each in measured}
        data |= {
            "hosts": hosts,
            "links": [[*map(hosts.index, pair), round(rates[pair], 4), delays[pair]] for pair in rates],
        }
    return replace(check, data=check.data | data)
