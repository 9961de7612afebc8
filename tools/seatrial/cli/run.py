# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Launch a test case. Launch options and the case's own flags may come in any order, and all after -- is the case's."""

import subprocess
import sys

from seatrial.base.console import say
from seatrial.base.errors import UsageError
from seatrial.base.flags import Parser
from seatrial.cli.launching import prepare_hosts
from seatrial.launch.job import case_command, launch
from seatrial.launch.options import LaunchOptions, add_launch_options, split_words
from seatrial.launch.session import Session
from seatrial.spec.case import cases, find_case


def main(words: list[str]) -> int:
    listing = "".join(f"\n  {case.name:10} {case.summary}" for case in cases())
    listing += f"\n  {'DIR':10} any folder with a case.toml"
    parser = Parser("seatrial run", usage="%(prog)s CASE [launch options] [case flags]", description=__doc__)
    parser.epilog = f"cases:{listing}"
    add_launch_options(parser)
    ours, theirs = split_words(parser, words, anywhere=True)
    if not theirs or theirs[0].startswith("-"):
        parser.parse(ours)
        raise UsageError(f"name a case first:{listing}")
    case, flags = find_case(theirs[0]), theirs[1:]
    if {"-h", "--help"} & set(ours):
        say(parser.format_help())
        return subprocess.call([sys.executable, str(case.script_path), *flags, "--help"]) if case.standard_flags else 0
    with Session(LaunchOptions.of(parser.parse(ours))) as session:
        command = [*case_command(session, case), *flags]
        prepare_hosts(session, command)
        return launch(session, command, None if case.is_lone_script else case)
