# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Every rank of `seatrial test`: runs the checks in turn, and reports each to the launcher."""

import importlib
import itertools
import json
import logging
import os
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from seatrial.base import status
from seatrial.base.errors import Failure
from seatrial.checks.harness.trial import Trial
from seatrial.distributed import runtime
from seatrial.distributed.failures import first_failure
from seatrial.distributed.faults import Injector
from seatrial.protocol import Checked
from seatrial.spec.fault import CHECK_KINDS, fault_parser
from seatrial.training.arguments import entry_point

TIME_LIMIT_IN_TIMEOUTS = 5


@entry_point
def main() -> None:
    settings = json.loads(sys.argv[1])
    # It advises on the speed of gathering a gradient, which only the comparison does.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="seatrial-") as scratch:
        # NCCL reads these once, and names its transport only in its log.
        os.environ["NCCL_DEBUG"] = "TRACE" if os.environ.get("NCCL_DEBUG") == "TRACE" else "INFO"
        os.environ["NCCL_DEBUG_FILE"] = f"{scratch}/nccl.log"
        runtime.setup_torch(settings["device"], settings["timeout"])
        try:
            _run_checks(settings, Path(os.environ["NCCL_DEBUG_FILE"]))
        except Exception as error:
            runtime.watchdog().end_job(first_failure(error))


def _run_checks(settings: dict[str, Any], nccl_log: Path) -> None:
    world, watchdog = runtime.world(), runtime.watchdog()
    faults = Injector(fault_parser(CHECK_KINDS)(settings["inject"]) if settings["inject"] else None, world)
    trial = Trial(world, faults, Path(settings["folder"]), settings["min_busbw"], nccl_log)
    # Where every node has a launcher, each must hear of every check.
    speaks = world.local_rank == 0 if settings["every_node_reports"] else world.rank == 0

    def report(**news: Any) -> None:
        if speaks:
            status.report(Checked(news))

    report(world=runtime.describe_world())
    end, limit = time.monotonic() + settings["duration"], settings["timeout"] * TIME_LIMIT_IN_TIMEOUTS
    names = settings["checks"]
    for number, name in enumerate(itertools.cycle(names), 1):
        report(started=name)
        runtime.barrier()  # A rank that dies in this check must not be taken for dying in the one before.
        watchdog.limit(limit, Failure(f"it did not finish within {limit:g} s", kind="hang"))
        faults.arm(number)
        watchdog.beat()
        checks = importlib.import_module(f"seatrial.checks.{name}").run(trial)
        checks, over = runtime.from_rank_zero((checks, time.monotonic() > end))
        report(finished=name, checks=[asdict(check) for check in checks])
        if over and number % len(names) == 0:
            return


if __name__ == "__main__":
    main()
