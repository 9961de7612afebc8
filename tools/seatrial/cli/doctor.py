# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Can a job start here? In an allocation, every host is probed. It needs no process group."""

from seatrial.acceptance.survey.examine import examine
from seatrial.base.console import say
from seatrial.base.flags import SECONDS, Parser
from seatrial.launch.options import LaunchOptions, add_host_options
from seatrial.launch.session import Session


def main(words: list[str]) -> int:
    parser = Parser("seatrial doctor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the findings in the form of result.json")
    parser.add_argument("--timeout", type=SECONDS, default=60, help="seconds that a host gets to answer (default: 60)")
    add_host_options(parser)
    args = parser.parse(words)
    with Session(LaunchOptions(args.nodes, 1, args.hostfile, args.launcher)) as session:
        result = examine(session, args.timeout)
        if stop := session.interruption:
            raise stop
    if args.json:
        say(result.to_json().rstrip())
    else:
        result.show()
    return result.exit_code
