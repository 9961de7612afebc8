# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`make gates`: how often the gate alarms on an unchanged machine, and whether it catches a slowdown of a fifth.

The slowdown is planted from outside: the cgroup v1 cpu controller gives the rank 80% of its core.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

from tests.support import SEATRIAL, result_of, run

FLAGS = ("benchmark", "fsdp", "-n", 1)


@contextlib.contextmanager
def share_of_a_core(share):
    """Yields the words that start a command under that quota."""
    group = Path(f"/sys/fs/cgroup/cpu/seatrial-gates-{os.getpid()}")
    group.mkdir()
    try:
        (group / "cpu.cfs_period_us").write_text("10000")
        (group / "cpu.cfs_quota_us").write_text(str(round(10000 * share)))
        yield ("sh", "-c", f'echo $$ >{group}/cgroup.procs && exec "$@"', "sh")
    finally:
        group.rmdir()


def gate(folder, *more, before=()):
    words = (*before, *SEATRIAL, *FLAGS, f"--output_dir={folder}", *more)
    run(*words, env={"OMP_NUM_THREADS": 1}, code=None, timeout=1800)
    result = result_of(folder)
    last, repeats = (
        result["by_name"].get("fsdp x1 against baseline") or result["checks"][0],
        result["summary"]["runs"][0]["repeats"],
    )
    print(
        f"{folder.name}: {result['verdict']}, {repeats} repeats, {last['status']}: {last['detail']}",
        flush=True,
    )
    return result["verdict"] == "PASS"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unchanged", type=int, default=20)
    parser.add_argument("--slowed", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="seatrial-") as name:
        folder = Path(name)
        assert gate(folder / "baseline")
        against = f"--baseline={folder / 'baseline'}"
        alarms = sum(not gate(folder / f"unchanged-{number}", against) for number in range(args.unchanged))
        with share_of_a_core(0.8) as slowly:
            missed = sum(gate(folder / f"slowed-{number}", against, before=slowly) for number in range(args.slowed))
    print(f"{alarms} of {args.unchanged} unchanged gates alarmed, and {missed} of {args.slowed} slowdowns were missed")
    raise SystemExit(bool(alarms or missed))


if __name__ == "__main__":
    main()
