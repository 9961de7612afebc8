# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Does this cluster train correctly, and at what speed? A quick run of the checks, or a soak."""

from seatrial.acceptance.asked import require_like_ranks, require_measurable
from seatrial.acceptance.checks import PROCEDURES
from seatrial.acceptance.checks.procedure import Procedure
from seatrial.acceptance.driver import Driver
from seatrial.acceptance.plan import Plan
from seatrial.base.console import print_table, say, tell
from seatrial.base.errors import UsageError
from seatrial.base.flags import SECONDS, Parser, duration, number
from seatrial.cli import checking
from seatrial.launch.options import LaunchOptions, add_launch_options
from seatrial.launch.session import Session
from seatrial.results.baseline import add_baseline_options, read_baseline
from seatrial.results.folder import new_run_id, unused_folder
from seatrial.spec.contract import Contract
from seatrial.spec.fault import CHECK_KINDS, fault_parser


def main(words: list[str]) -> int:
    args = _parser().parse(words)
    if args.list:
        rows = ((each.name, each.summary + _remark(each)) for each in PROCEDURES.values())
        print_table(("check", "what it proves"), rows)
        return 0
    checks, omitted = checking.chosen(args.only, [name for name, each in PROCEDURES.items() if each.in_test])
    plan = Plan("test", checks, args.timeout, omitted, args.device, duration=args.duration, fault=args.inject)
    session, baseline, floors = Session(LaunchOptions.of(args)), read_baseline(args), Contract(busbw=args.min_busbw)
    size = session.placement.world_size
    if args.inject and args.inject.rank >= size:
        raise UsageError(f"--inject names rank {args.inject.rank}, but the job has only ranks 0 to {size - 1}")
    require_measurable(floors, "--min-busbw", plan, session.placement)
    require_like_ranks(baseline, session.placement, args.device)
    driver = Driver(session, plan, checking.expectations(args, floors, baseline), vars(args), words)
    if args.dry_run:
        say(driver.command_line())
        return 0
    with session:
        driver.await_nodes(args.arrival)
        if not session.placement.leads:
            return driver.follow()
        folder = args.output_dir or unused_folder("test", new_run_id(session.system.scheduler.job_id))
        tell(f"running {', '.join(checks)} on {size} ranks")
        conclusion = driver.lead(folder)
    return checking.show(conclusion, folder, as_json=args.json)


def _remark(check: Procedure) -> str:
    if check.needs_flag:
        return f" (With accept {check.needs_flag}.)"
    return "" if check.in_test else " (On request.)"


def _parser() -> Parser:
    parser = Parser("seatrial test", description=__doc__)
    add = parser.add_argument
    checking.add_check_options(parser, "test")
    checking.add_verdict_options(parser, local=False)
    add("--list", action="store_true", help="explain the checks")
    add("--duration", type=duration, default=0, metavar="TIME", help="repeat the checks for this long: 90, 30m or 8h")
    add("--min-busbw", type=number(0, 1e6), metavar="GB/S", help="the least all-reduce bus bandwidth that passes")
    add("--timeout", type=SECONDS, default=120, help="seconds that a rank may be silent; a check gets five times that")
    kinds = f"{', '.join(CHECK_KINDS)}; S counts checks"
    add("--inject", type=fault_parser(CHECK_KINDS), metavar="KIND:rank=R[,step=S]", help=kinds)
    add_baseline_options(parser)
    add_launch_options(parser, retries=False)
    return parser
