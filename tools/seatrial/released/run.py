# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`Run("ddp", args)`, as the case scripts of release 0.1.0 use it."""

import argparse
import sys
from types import TracebackType
from typing import NoReturn

from seatrial.training.lifecycle import Lifecycle
from seatrial.training.options import RunOptions, run_options


class Run(Lifecycle):
    def __init__(self, case: str, args: argparse.Namespace) -> None:
        super().__init__(RunOptions(case, **run_options(args)))
        self.args = args

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> NoReturn:
        super().__exit__(kind, error, traceback)
        sys.exit(0)
