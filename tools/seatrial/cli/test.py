# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Does this cluster train correctly, and at what speed? Runs the checks through the launcher."""

import argparse
import re
from pathlib import Path

from seatrial.base.console import print_table, say
from seatrial.base.errors import UsageError, unknown
from seatrial.base.files import write_atomically
from seatrial.base.flags import SECONDS, Parser, number
from seatrial.checks.harness.catalog import catalog
from seatrial.checks.harness.suite import Suite
from seatrial.launch.options import LaunchOptions, add_launch_options
from seatrial.launch.session import Session
from seatrial.results.baseline import add_baseline_options, compare_speeds, read_baseline
from seatrial.results.folder import new_run_id, set_result_aside, unused_folder
from seatrial.results.junit import junit_xml
from seatrial.spec.fault import CHECK_KINDS, fault_parser
from seatrial.spec.hardware import DEVICE_CHOICES


def main(words: list[str]) -> int:
    parser = Parser("seatrial test", description=__doc__)
    add = parser.add_argument
    add("--only", type=str.lower, metavar="A,B", help="the checks to run")
    add("--list", action="store_true", help="explain the checks")
    add("--json", action="store_true", help="print result.json in place of the table")
    add("--duration", type=_duration, default=0, metavar="TIME", help="repeat the checks for this long: 90, 30m or 8h")
    add("--min-busbw", type=number(0, 1e6), metavar="GB/S", help="the least all-reduce bus bandwidth that passes")
    add("--device", type=str.lower, choices=DEVICE_CHOICES, default="auto")
    add("--output_dir", type=Path, help="default: runs/test-<job id or time>")
    add("--timeout", type=SECONDS, default=120, help="seconds that a rank may be silent; a check gets five times that")
    add(
        "--inject",
        type=fault_parser(CHECK_KINDS),
        metavar="KIND:rank=R[,step=S]",
        help=f"{', '.join(CHECK_KINDS)}; S counts checks",
    )
    add_baseline_options(parser)
    add_launch_options(parser, retries=False)
    args = parser.parse(words)
    known = catalog()
    if args.list:
        print_table(
            ("check", "what it proves"),
            ((each.name, each.summary + " (On request.)" * each.on_request) for each in known.values()),
        )
        return 0
    names = (
        args.only.replace(" ", "").split(",")
        if args.only is not None
        else [name for name in known if not known[name].on_request]
    )
    if strangers := [name for name in names if name not in known]:
        raise unknown("check", strangers[0], known)
    if args.min_busbw is not None and "fabric" not in names:
        raise UsageError("--min-busbw is judged by the fabric check, so add that to --only")
    entries, baseline = [entry for entry in known.values() if entry.name in names], read_baseline(args)
    session = Session(LaunchOptions.of(args))
    placement = session.placement
    folder = args.output_dir or unused_folder("test", new_run_id(session.survey.scheduler.job_id))
    suite = Suite(session, args, folder)
    if args.dry_run:
        suite.print_line(entries)
        return 0
    if placement.leads:
        set_result_aside(folder)
    result = suite.run(entries)
    if baseline:
        result.checks += compare_speeds(result, baseline, args.margin)
    if args.json:
        say(result.to_json().rstrip())
    else:
        result.show(folder if placement.leads else None)
    if placement.leads:
        result.write(folder)
        write_atomically(folder / "junit.xml", junit_xml(result))
    return suite.stopped_by.exit_code if suite.stopped_by else result.exit_code


def _duration(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([smh]?)", text.lower())
    if not found:
        raise argparse.ArgumentTypeError(f"expected a time such as 90, 30m or 8h, got {text!r}")
    return SECONDS(str(float(found[1]) * {"m": 60, "h": 3600}.get(found[2], 1)))
