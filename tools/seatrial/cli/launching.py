# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What `launch`, `run` and `benchmark` share on the command line."""

from collections.abc import Sequence

from seatrial.base.flags import value_of
from seatrial.launch.session import Session


def preflight_if_asked(session: Session, case_flags: Sequence[str] = ()) -> None:
    if budget := session.options.preflight:
        from seatrial.acceptance.preflight import preflight  # Other launches need not wait for all of acceptance.

        preflight(session, budget, (value_of("--device", case_flags) or "auto").lower())
