# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Runs jobs of two forked ranks in turn, under the null driver. It takes their command lines as a JSON list."""

import json
import sys
from pathlib import Path

from tests.null_cuda import SUPPLY_VALUES
from tests.ranks import Job

if __name__ == "__main__":
    for program, *arguments in json.loads(sys.argv[1]):
        output = Job(2, Path(program), *arguments, before=SUPPLY_VALUES).finish(None)
        assert "Traceback" not in output, f"{arguments}\n{output[-6000:]}"
