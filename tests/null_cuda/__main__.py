# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Runs a command under the null driver: `python -m tests.null_cuda --gpus 2 -- seatrial test -n 2`."""

import argparse
import os

from tests.null_cuda import with_null_gpus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpus", type=int, default=1, choices=range(1, 65), metavar="N")
parser.add_argument("--exclusive", action="store_true", help="one process a GPU, as in EXCLUSIVE_PROCESS mode")
parser.add_argument("command", nargs="+")
args = parser.parse_args()
os.execvpe(args.command[0], args.command, os.environ | with_null_gpus(args.gpus, exclusive=args.exclusive))
