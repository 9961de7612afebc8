# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`make gpu-proof`: every path that needs an accelerator, offline, and one archive of all that it has shown."""

import argparse
import functools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from seatrial.results.folder import new_run_id, unused_folder
from seatrial.results.result import FAIL, WARN, Check
from tests.proof import steps
from tests.proof.archive import pack
from tests.proof.runner import Runner
from tests.support import kill_tree, run

_CORES_A_STEP, _MOST_AT_ONCE = 4, 4
_DEVICES = (
    "import torch; a = torch.accelerator; print(a.device_count() and a.current_accelerator().type, a.device_count())"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="llama3_2_1b", help="for the speed; the default needs about 30 GiB")
    add("--budget", type=int, default=240, help="seconds of the acceptance")
    add("--checks", metavar="A,B", help="of the acceptance (default: all)")
    add("--limit", type=int, default=180, help="seconds after which a step counts as hung")
    add("--only", metavar="A,B", help="the steps to run (default: all)")
    add("--without", metavar="A,B", default="", help="steps to leave out")
    add("--output_dir", type=Path, default=unused_folder("gpu-proof", new_run_id(None)))
    args = parser.parse_args()
    if args.output_dir.exists():
        parser.error(f"{args.output_dir} exists, and its runs would be resumed. Name another folder.")
    accept = functools.partial(steps.accept, budget=args.budget, only=[f"--only={args.checks}"] if args.checks else [])
    alone = {"accept": accept, "speed": functools.partial(steps.speed, model=args.model), **steps.RIVALS}
    groups = [steps.PLAIN, steps.VARIED, *({name: step} for name, step in alone.items())]
    names = [name for group in groups for name in group]
    chosen, left_out = (args.only.split(",") if args.only else names), list(filter(None, args.without.split(",")))
    if strangers := {*chosen, *left_out} - {*names}:
        parser.error(f"there is no step {strangers.pop()}. Choose from: {', '.join(names)}")
    chosen = [name for name in chosen if name not in left_out]
    device, count = run(sys.executable, "-c", _DEVICES).stdout.split()[-2:]
    if count == "0":
        sys.exit("torch finds no accelerator here, so there is nothing to prove.")
    folder = args.output_dir.resolve()
    os.environ.setdefault("SEATRIAL_CACHE", str(folder / "cache"))
    runner = Runner(folder, device, int(count), args.limit)
    runner.result.summary["partial"] = [f"{name} was left out" for name in names if name not in chosen]
    prove(runner, [{name: step for name, step in group.items() if name in chosen} for group in groups])
    runner.result.show(folder)
    print(f"To report this, attach {pack(folder)}")
    sys.exit(runner.result.exit_code)


def prove(runner, groups):
    """The result and the archive are current after each group, and after a time limit's signal."""
    at_once = max(1, min(_MOST_AT_ONCE, len(os.sched_getaffinity(0)) // _CORES_A_STEP))
    unfinished = Check.missing("proof", "it was stopped before its last step")

    def keep(*more):
        replace(runner.result, checks=[*runner.result.checks, *more]).write(runner.folder)
        pack(runner.folder)

    def stop(*_):
        keep(unfinished)
        kill_tree(os.getpid())

    signal.signal(signal.SIGTERM, stop)
    for group in filter(None, groups):
        with ThreadPoolExecutor(at_once) as pool:
            for name, step in group.items():
                pool.submit(runner.attempt, name, step, WARN if name in steps.RIVALS else FAIL)
        keep(unfinished)
    keep()


if __name__ == "__main__":
    main()
