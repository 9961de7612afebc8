# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`--preflight`: a short acceptance of a job's hosts and its spares, before the job."""

from dataclasses import replace

from seatrial.acceptance.asked import least_budget, require_enough_time
from seatrial.acceptance.checks import ACCEPTANCE, PROCEDURES
from seatrial.acceptance.checks.procedure import Phase
from seatrial.acceptance.driver import Driver
from seatrial.acceptance.measurements import Expectations
from seatrial.acceptance.plan import Plan, patience_for
from seatrial.base.console import some, tell
from seatrial.base.errors import Failure
from seatrial.cluster.variables import job_context
from seatrial.launch.options import AS_LONG_AS_NEEDED
from seatrial.launch.session import Session
from seatrial.protocol import JobContext, Kind
from seatrial.results.folder import new_run_id, unused_folder
from seatrial.results.result import FAIL, PASS

_USUAL_SECONDS, _HEADROOM = 180.0, 1.25
_CHECKS = [name for name in ACCEPTANCE if PROCEDURES[name].phase is not Phase.WHOLE or name == "collectives"]


def preflight(session: Session, budget: float, device: str) -> None:
    """Leaves the session placed on good hosts, or raises."""
    wanted = session.placement
    everyone = [*wanted.hosts, *wanted.spares]
    session.placement = session.on(everyone)
    if budget == AS_LONG_AS_NEEDED:
        budget = max(_USUAL_SECONDS, _HEADROOM * least_budget(session, Plan("preflight", _CHECKS, 0, device=device)))
    omitted = [name for name in ACCEPTANCE if name not in _CHECKS]
    plan = Plan("preflight", _CHECKS, patience_for(budget), omitted, device, budget)
    require_enough_time(session, plan)
    if session.options.dry_run:
        session.placement = wanted
        return
    driver = Driver(session, plan, Expectations(), {"budget": budget, "preflight": True})
    if not wanted.leads:
        if code := driver.follow():
            raise Failure("the preflight failed: see node 0's log", kind=Kind.VERDICT, exit_code=code)
        return
    folder = unused_folder("preflight", new_run_id(session.system.scheduler.job_id))
    conclusion = driver.lead(folder)
    if failure := session.signalled or conclusion.unwritten:
        raise failure
    result, good = conclusion.result, conclusion.result.summary["good_hosts"]
    # After a pass, a host whose speed stayed in doubt comes last. After any other verdict it is left out.
    usable = sorted(everyone, key=lambda host: host not in good) if result.verdict == PASS else good
    can_go_on = not wanted.rendezvous and len(good) >= len(wanted.hosts) and result.summary["good_hosts_pass"]
    if result.verdict != PASS and not can_go_on:
        lapses = (check for check in result.checks if check.status == FAIL or check.is_required)
        causes = some((f"{check.name}: {check.detail}" for check in lapses), 3)
        if result.guilty():
            causes += f" The job needs {len(wanted.hosts)} good hosts, and has {len(good)}: add --spares."
        what = "failed" if result.verdict == FAIL else "is incomplete"
        raise Failure(f"the preflight {what}, so nothing was launched. {causes} See {folder}.", kind=Kind.VERDICT)
    bad, chosen = [host for host in everyone if host not in usable], usable[: len(wanted.hosts)]
    context = JobContext(exclude=",".join(filter(None, (job_context(session.system.env).exclude, *bad))))
    session.system = replace(session.system, env={**session.system.env, **context.encode()})  # For later placements.
    hosts = [host for host in everyone if host in chosen]
    session.placement = replace(wanted, hosts=hosts, spares=usable[len(hosts) :])
    tell(f"preflight: going on without {some(bad)}. See {folder}." if bad else "preflight: passed")
