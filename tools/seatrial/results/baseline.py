# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Speed against an earlier result. It makes checks of its own, apart from correctness."""

import argparse
import math
from pathlib import Path

import msgspec

from seatrial.base.console import some
from seatrial.base.errors import UsageError
from seatrial.base.flags import Parser, number
from seatrial.base.secrets import redact_all
from seatrial.results.changes import facts_by_host
from seatrial.results.result import FAIL, SKIP, Check, Result, read_result

_MARGIN = 0.2
_COMPARABLE = ("world_size", "device", "model")
_WAY_OUT = "Run as it did, or give another --baseline."


def add_baseline_options(parser: Parser) -> None:
    parser.add_argument(
        "--baseline", type=Path, metavar="RESULT", help="fail speeds that have dropped since this result.json"
    )
    parser.add_argument("--margin", type=number(0, 0.99), help=f"the drop that --baseline allows (default: {_MARGIN})")


def read_baseline(args: argparse.Namespace) -> Result | None:
    """It also fills in `args.margin`."""
    if args.margin is not None and not args.baseline:
        raise UsageError("--margin is the drop that --baseline allows, so it needs that option too")
    args.margin = _MARGIN if args.margin is None else args.margin
    baseline = read_result(args.baseline) if args.baseline else None
    if baseline and not any(check.speeds for check in baseline.checks):
        raise UsageError(f"{args.baseline} holds no speeds. Use a result of seatrial's accept, test or benchmark.")
    for check in baseline.checks if baseline else ():
        if bad := [name for name, speed in check.speeds.items() if not 0 < speed < math.inf]:
            raise UsageError(f"{args.baseline}: the speed {bad[0]!r} of {check.name} is not a positive number")
    try:  # Now, and not once the run is over.
        facts_by_host(baseline or Result(""))
    except msgspec.ValidationError as error:
        raise UsageError(f"{args.baseline}: its inventory or its charts are damaged: {error}") from None
    if baseline:
        _redact_settings(baseline)
    return baseline


def _redact_settings(baseline: Result) -> None:
    """Release 0.2.0 stored some secrets of the hosts' variables, and the changes would show them."""
    baseline.config, baseline.is_redacted = redact_all(baseline.config), True
    for own in filter(None, (baseline.summary.get("inventory") or {}).values()):
        own |= redact_all({name: value for name, value in own.items() if name.isupper() and "_" in name})


def require_comparable(baseline: Result | None, **planned: object) -> None:
    """Refuses what is known to differ before the run. A device of auto is not known yet."""
    known = {key: value for key, value in planned.items() if value != "auto"}
    if baseline and (differences := _differences(baseline, known)):
        raise UsageError(f"the baseline has {differences}, so its speeds cannot be compared. {_WAY_OUT}")


def require_scales(baseline: Result | None, sizes: list[int]) -> None:
    """For a benchmark, which has a world size for each scale."""
    if baseline is None:
        return
    known = {run.get("ranks") for run in baseline.summary.get("runs", ())}
    if known and (missing := [size for size in sizes if size not in known]):
        raise UsageError(f"the baseline has no runs on {some(missing)} ranks, but on {some(known)}. {_WAY_OUT}")


def _differences(baseline: Result, now: dict[str, object]) -> str:
    then = baseline.config | baseline.topology
    return some(f"{key} {then.get(key)}, not {value}" for key, value in now.items() if then.get(key) != value)


def compare_speeds(result: Result, baseline: Result, margin: float, *, is_complete: bool = True) -> list[Check]:
    """A comparison that was asked for and cannot be made is a failure, unless the run was cut short."""
    now, unjudged = result.config | result.topology, FAIL if is_complete and not result.interrupted else SKIP
    if differences := _differences(baseline, {key: now.get(key) for key in _COMPARABLE}):
        return [Check("baseline", unjudged, f"not compared: the baseline has {differences}. {_WAY_OUT}")]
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
    if not checks:
        return [Check("baseline", unjudged, f"not compared: it has none of this run's speeds. {_WAY_OUT}")]
    if new := [check.name for check in result.checks if check.speeds and not earlier.get(check.name)]:
        checks.append(Check("baseline", SKIP, f"it has no speeds for {some(new)}"))
    return checks
