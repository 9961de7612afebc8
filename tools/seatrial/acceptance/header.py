# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The first line of a run's measurements: what was asked for, where and by whom. It holds no secret."""

import platform
from collections.abc import Sequence
from typing import Any

import msgspec
import psutil

from seatrial import __version__
from seatrial.acceptance.hosts.survey import unnamed_hosts
from seatrial.acceptance.measurements import FORMAT, Expectations, Header
from seatrial.acceptance.plan import Plan
from seatrial.base.secrets import command_text, redact_all
from seatrial.cluster.machine import NODE_NAME
from seatrial.launch.session import Session
from seatrial.results.result import timestamp


def header_of(
    session: Session, plan: Plan, expected: Expectations, config: dict[str, Any], words: Sequence[str]
) -> Header:
    system, placement = session.system, session.placement
    occasion = {
        "cluster": system.scheduler.cluster_name(),
        "job": system.scheduler.job_id,
        "operator": f"{psutil.Process().username()} on {system.machine.hostname}",
        "command": command_text(["seatrial", plan.command, *words]) if plan.command != "preflight" else None,
    }
    return Header(
        FORMAT,
        timestamp(),
        {"seatrial": __version__, "python": platform.python_version()},
        redact_all(config),
        plan,
        msgspec.structs.replace(expected, contract=expected.contract.redacted()),
        unnamed_hosts(placement),
        placement.per_node,
        placement.rendezvous is not None,
        bool(system.env.get(NODE_NAME)),
        {name: text for name, text in occasion.items() if text},
    )
