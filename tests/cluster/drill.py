# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`make drill`: plants one fault at a time in a Slurm lab, and scores what `seatrial accept` says. It needs root."""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster.faults import FAULTS, FaultLab
from tests.cluster.labs import HERE
from tests.support import SEATRIAL, background


def in_allocation(lab, *words, limit=420):
    """The output of a seatrial command on the login host. Its remarks go to the lab's log as they come."""
    salloc = (HERE / "slurm-lab", "run", "salloc", "--quiet", "--no-kill", f"--nodes={len(lab.nodes)}")
    output = lab.work.with_name("output")
    line = ("sh", "-c", 'exec "$@" >"$0"', output, *salloc, *SEATRIAL, *words)
    with background(*line, log=lab.log, env=lab.env | {"OMP_NUM_THREADS": "1"}, cwd=lab.work) as process:
        process.wait(limit)
    return output.read_text()


def flagged(result):
    return [check for check in result["checks"] if check["status"] in ("WARN", "FAIL")]


def score(name, guilty, result):
    """Right: it runs to its end, fails, names all the guilty and names nobody else."""
    named = {host for check in flagged(result) for host in check["hosts"]}
    if any(check["name"] == "budget" for check in result["checks"]):
        return "out of time"
    if name.startswith("healthy"):
        is_clean = result["verdict"] == "PASS" and not flagged(result)
        return "right" if is_clean else "false alarm"
    if named - set(guilty):
        return "blames the innocent"
    if not flagged(result):
        return "missed"
    if result["verdict"] != "FAIL":
        return "only warns"
    return "unnamed" if set(guilty) - named else "right"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", help=f"default: all of {', '.join(FAULTS)}")
    parser.add_argument("--budget", default="3m")
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--seed", type=int, help="chooses the victims; default: at random")
    args = parser.parse_args()
    if strangers := set(args.faults) - set(FAULTS):
        parser.error(f"there is no fault {', '.join(strangers)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # So that the lab comes down.
    folder, dice, scores = Path(tempfile.mkdtemp(prefix="drill-")), random.Random(args.seed), []
    print(f"The logs are in {folder}", flush=True)
    for number, name in enumerate(args.faults or FAULTS):
        with FaultLab(folder / f"{number}-{name}", args.nodes, metered=True) as lab:
            victim = dice.choice(lab.nodes)
            guilty, began = FAULTS[name](lab, victim), time.monotonic()
            try:
                result = json.loads(in_allocation(lab, "accept", "--json", f"--budget={args.budget}", *lab.flags))
                scores.append(score(name, guilty, result))
            except (subprocess.TimeoutExpired, ValueError):
                result = {"checks": []}
                scores.append("no verdict")
            print(f"{name:18} {victim:6} {time.monotonic() - began:4.0f} s  {scores[-1]}", flush=True)
        for check in (each for each in result["checks"] if each in flagged(result) or each["data"].get("required")):
            print(f"    {check['status']} {check['name']} {check['hosts']}: {check['detail'][:200]}", flush=True)
    print(f"{scores.count('right')} of {len(scores)} right")
    sys.exit(scores.count("right") < len(scores))


if __name__ == "__main__":
    main()
