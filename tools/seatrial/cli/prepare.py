# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Fetch the data, tokenizer and weights that a case needs with these flags, for offline nodes."""

import os
import sys

from seatrial.base.errors import UsageError
from seatrial.base.flags import Parser
from seatrial.spec.case import find_case
from seatrial.spec.requirements import require_installed


def main(words: list[str]) -> int:
    parser = Parser("seatrial prepare", usage="%(prog)s CASE [case flags]", description=__doc__)
    parser.add_argument("case", metavar="CASE")
    case = find_case(parser.parse(words[:1]).case)
    if not case.standard_flags:  # A script that ignores the flag would train on the login node.
        raise UsageError(
            f"{case.name} may not know --prepare. If it uses kit.case_parser, put standard_flags = true into its"
            " case.toml. For its requirements.txt, run `seatrial install`."
        )
    require_installed(case)
    os.execv(sys.executable, [sys.executable, str(case.script_path), "--prepare", *words[1:]])
