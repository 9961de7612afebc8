# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Speed against an earlier result. It makes checks of its own, apart from correctness."""

import argparse
import math
from pathlib import Path

from seatrial.base.console import some
from seatrial.base.errors import UsageError
from seatrial.base.flags import Parser, number
from seatrial.results.result import WARN, Check, Result, read_result

_COMPARABLE = ("world_size", "device", "model")


def add_baseline_options(parser: Parser) -> None:
    parser.add_argument(
        "--baseline", type=Path, metavar="RESULT", help="fail speeds that have dropped since this result.json"
    )
    parser.add_argument(
        "--margin", type=number(0, 0.99), default=0.2, help="the drop that --baseline allows (default: 0.2)"
    )


def read_baseline(args: argparse.Namespace) -> Result | None:
    baseline = read_result(args.baseline) if args.baseline else None
    if baseline and not any(check.speeds for check in baseline.checks):
        raise UsageError(f"{args.baseline} holds no speeds. Use a result of seatrial's accept, test or benchmark.")
    for check in baseline.checks if baseline else ():
        if bad := [name for name, speed in check.speeds.items() if not 0 < speed < math.inf]:
            raise UsageError(f"{args.baseline}: the speed {bad[0]!r} of {check.name} is not a positive number")
    return baseline


def compare_speeds(result: Result, baseline: Result, margin: float) -> list[Check]:
    now, then = (each.config | each.topology for each in (result, baseline))
    if changed := [
        f"{key} {then.get(key)}, not {now.get(key)}" for key in _COMPARABLE if then.get(key) != now.get(key)
    ]:
        return [Check("baseline", WARN, f"not compared: the baseline has {some(changed)}")]
    earlier = {check.name: check.speeds for check in baseline.checks}
    checks = []
    for check in result.checks:
        known = earlier.get(check.name, {})
        if ratios := {name: speed / known[name] for name, speed in check.speeds.items() if known.get(name)}:
            worst = min(ratios, key=ratios.__getitem__)
            detail = (
                f"{worst} is {check.speeds[worst]:.4g}, {ratios[worst]:.0%} of the baseline's; the least allowed is"
                f" {1 - margin:.0%}"
            )
            checks.append(Check.of(f"{check.name} against baseline", ratios[worst] >= 1 - margin, detail))
    return checks or [
        Check("baseline", WARN, "not compared: the baseline has none of the speeds that this run measured")
    ]
