# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Install a case's requirements.txt into this environment. It keeps the torch that is there."""

from seatrial.base.console import say
from seatrial.base.flags import Parser
from seatrial.spec.case import find_case
from seatrial.spec.requirements import REQUIREMENTS, install, requirements_file


def main(words: list[str]) -> int:
    parser = Parser("seatrial install", description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="CASE", help="a case's folder, or the name of a shipped one")
    for case in [find_case(reference) for reference in parser.parse(words).cases]:
        if path := requirements_file(case):
            install(path)
        else:
            say(f"The case {case.name} has no {REQUIREMENTS}, so there is nothing to install.")
    return 0
