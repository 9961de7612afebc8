# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What `launch`, `run` and `benchmark` share on the command line."""

from collections.abc import Sequence

from seatrial.base.flags import value_of
from seatrial.launch.session import Session
from seatrial.launch.stage import stage


def prepare_hosts(session: Session, case_flags: Sequence[str] = ()) -> None:
    """What `--preflight` and `--stage` ask for."""
    if budget := session.options.preflight:
        from seatrial.acceptance.preflight import preflight  # Other launches need not wait for all of acceptance.

        preflight(session, budget, (value_of("--device", case_flags) or "auto").lower())
    if session.options.stage:
        stage(session, session.options.stage)
