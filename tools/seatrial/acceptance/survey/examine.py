# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`seatrial doctor`: probe every host, then judge."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from seatrial.acceptance.survey import across, exchange, probe
from seatrial.acceptance.survey.facts import Facts, collect
from seatrial.acceptance.survey.findings import judge_hosts
from seatrial.base.console import some, tell
from seatrial.cluster.ranks import master_port
from seatrial.cluster.schedulers import Scheduler
from seatrial.launch.attempt import Attempt
from seatrial.launch.placement import Peers, Placement
from seatrial.launch.session import AT_ONCE, Session, Task
from seatrial.results.result import FAIL, PASS, SKIP, Check, Result

_MEETING_SECONDS = 8


def examine(session: Session, timeout: float) -> Result:
    survey, placement = session.survey, session.placement
    with _marker() as marker:
        if placement.peers:
            facts, checks = _among_peers(survey.machine.hostname, placement.peers, marker, timeout)
        elif placement.is_local:
            facts, checks = {survey.machine.hostname: collect(marker, timeout)}, []
        else:
            facts, checks = _through_launcher(session, marker, timeout)
    if len(facts) < 2:
        login = survey.scheduler.name == Scheduler.name and survey.machine.schedulers
        why = (
            "this is a login node: run the doctor in a job to probe the compute nodes"
            if login
            else "only one host was probed from here"
        )
        checks += [Check(topic, SKIP, why) for topic in across.TOPICS if all(check.name != topic for check in checks)]
    versions = {"torch": next(iter(facts.values()))["stack"].get("torch")} if facts else {}
    topology = {"scheduler": survey.scheduler.name, "site": survey.site.name, "hosts": list(facts)}
    return Result("doctor", (judge_hosts(facts) if facts else []) + checks, {"timeout": timeout}, versions, topology)


@contextlib.contextmanager
def _marker() -> Iterator[str]:
    """A new file in the working folder. If none can be made, the storage finding says why."""
    with contextlib.ExitStack() as stack:
        name = os.getcwd()
        with contextlib.suppress(OSError):
            name = stack.enter_context(tempfile.NamedTemporaryFile(dir=".", prefix=".seatrial-doctor-")).name
        yield name


def _through_launcher(session: Session, marker: str, timeout: float) -> tuple[dict[str, Facts], list[Check]]:
    placement, asking = session.placement, ("facts", str(timeout), marker)
    tell(f"probing {len(placement.hosts)} hosts through {placement.launcher}")
    gone = session.survey.scheduler.lost_hosts(placement.hosts)
    hosts = [host for host in placement.hosts if host not in gone]
    complaints = dict.fromkeys(gone, "the scheduler lists it as down")
    # Many hosts are first asked together, and only the silent ones then get a launch of their own.
    facts = _answers(session.run(_task(session, session.on(hosts), timeout, asking))) if len(hosts) > AT_ONCE else {}
    silent = [host for host in hosts if host not in facts]
    for host, attempt in session.probe_each(silent, lambda each: _task(session, each, timeout, asking)).items():
        facts |= _answers(attempt)
        complaints[host] = attempt.failure.message if attempt.failure else "it printed nothing"
    facts = {host: facts[host] for host in hosts if host in facts}
    silent = [host for host in placement.hosts if host not in facts]
    detail = (
        f"no answer from {some(silent)} ({complaints[silent[0]]}). Check that it is up, and has this Python at the same"
        " path."
        if silent
        else ""
    )
    checks = [Check.of("hosts", not silent, detail or f"all {len(facts)} answered", silent)]
    if len(facts) > 1:
        master, port, seconds = (
            next(iter(facts)),
            master_port(session.survey.env, os.getpid()),
            min(timeout, _MEETING_SECONDS + len(facts) / 50),
        )
        words = ("meet", str(seconds), master, str(port), str(len(facts) - 1))
        meeting = _answers(session.run(_task(session, session.on(list(facts)), seconds + timeout, words)))
        facts = {host: own | meeting.get(host, {}) for host, own in facts.items()}
        checks += across.judge_across(facts, port)
    return facts, checks


def _task(session: Session, placement: Placement, seconds: float, words: tuple[str, ...]) -> Task:
    return Task([session.survey.python, "-m", probe.__name__, *words], placement, seconds, is_probe=True)


def _answers(attempt: Attempt) -> dict[str, Facts]:
    return {attempt.hosts[rank]: report for rank, report in probe.read_answers(attempt.output).items()}


def _among_peers(name: str, peers: Peers, marker: str, timeout: float) -> tuple[dict[str, Facts], list[Check]]:
    """A platform started the doctor on every node, and node 0 collects their facts."""
    own = collect(marker, timeout)
    if peers.node_rank:

        def report(first_marker: str) -> Facts:
            return (
                own
                | exchange.look_up([peers.master, name])
                | {
                    "host": name,
                    "node": peers.node_rank,
                    "sees_marker": Path(first_marker).exists(),
                }
            )

        error = exchange.visit(peers.master, peers.port, timeout, report).get("port_error")
        detail = (
            f"{name} cannot reach {peers.master}:{peers.port} ({error}). Is node 0 running?"
            if error
            else "node 0 has the whole job's findings"
        )
        return {name: own}, [Check("port", FAIL if error else PASS, detail, [name] if error else [])]
    reports = exchange.serve(peers.port, peers.nodes - 1, timeout, marker)
    facts = {name: own | exchange.look_up([peers.master, name]) | {"clock_offset": 0.0}} | {
        each["host"]: each for each in reports
    }
    missing = sorted(set(range(1, peers.nodes)) - {each["node"] for each in reports})
    detail = (
        f"node {some(missing)} did not reach {peers.master}:{peers.port} within {timeout:g} s. See its log."
        if missing
        else f"all {peers.nodes} answered"
    )
    compared = across.judge_across(facts, peers.port, sharing_expected=False) if len(facts) > 1 else []
    return facts, [Check.of("hosts", not missing, detail), *compared]
