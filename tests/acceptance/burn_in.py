# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`make simulate-burn-in`: 72 hours on a simulated fleet, with what its files and this process's memory come to."""

import argparse
import contextlib
import io
import resource
import sys
import tempfile
from pathlib import Path

from seatrial.acceptance.burn_in import BurnIn
from seatrial.acceptance.measurements import Rank
from seatrial.results.certificate import write_verdict
from tests.acceptance.fleet import Fleet


def burn_in(fleet, folder, hours, **options):
    """Starts one in `folder`, or goes on with it."""
    header = fleet.header(hours * 3600, cycle=1800, **options)
    result = BurnIn(Path(folder), header, lambda interim: write_verdict(interim, Path(folder))).run(fleet, 300)
    write_verdict(result, Path(folder))
    return result


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=512)
    parser.add_argument("--hours", type=int, default=72)
    args, planted, most = parser.parse_args(), set(), 0

    def before_cycle(fleet, number):
        """One device is wrong in one cycle of fifty. In every tenth, another is slow for that cycle. One host dies."""
        nonlocal most
        names = fleet.names
        fleet.wrong_devices = {Rank(names[1], 3)} if number % 50 == 0 else set()
        fleet.slow_devices = {Rank(names[(2 + number // 10) % len(names)]): 0.7} if number % 10 == 0 else {}
        fleet.dies = (names[-1], 200) if number == 25 else None
        planted.update(rank.host for rank in (*fleet.wrong_devices, *fleet.slow_devices))
        planted.update(fleet.dies[:1] if fleet.dies else ())
        most = max(most, bytes_in(folder))
        if number in (2, 10) or number % 25 == 0:
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            print(f"| {number} | {bytes_in(folder) >> 20} | {memory} |", flush=True)

    print("| Before cycle | Files, MiB | Peak memory, MiB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        result = burn_in(Fleet(args.hosts, before_cycle=before_cycle), folder, args.hours)
        guilty, cycles = set(result.guilty()), len(result.summary["burn_in"]["cycles"])
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"| After all {cycles} | {bytes_in(folder) >> 20} | {memory} |")
    print(f"Between cycles, the files never exceeded {most >> 20} MiB.")
    print(f"{len(guilty & planted)} of {len(planted)} faulty hosts were named, and {len(guilty - planted)} good ones.")
    print(f"{len(result.summary['good_hosts'])} hosts are good.")
    sys.exit(guilty != planted)


if __name__ == "__main__":
    main()
