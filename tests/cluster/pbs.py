# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A stand-in for OpenPBS on the lab's hosts, since it cannot be installed. It behaves as release 23.06 was seen to.

As a program it is `pbs.py FOLDER qsub|qstat|pbsnodes ...`. A test plays the scheduler, and chooses each job's hosts.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import sys
import time
from pathlib import Path

SECONDS_TO_NOTICE = 5  # The real one takes a minute.
_ATTRIBUTES = {"N": "Job_Name", "o": "Output_Path", "j": "Join_Path", "A": "Account_Name", "q": "queue"}


def qsub(folder, words):
    parser = argparse.ArgumentParser()
    for flag in "lW":
        parser.add_argument(f"-{flag}", action="append", default=[])
    for flag in (*_ATTRIBUTES, "v"):
        parser.add_argument(f"-{flag}")
    text, number = Path(words[-1]).read_text(), len(list(folder.glob("*.json"))) + 1
    args = vars(parser.parse_args([*shlex.split(" ".join(re.findall(r"(?m)^#PBS (.*)", text))), *words[:-1]]))
    job = {name: args[flag] for flag, name in _ATTRIBUTES.items() if args[flag]}
    job |= dict(each.split("=", 1) for each in (*args["W"], *(f"Resource_List.{each}" for each in args["l"])))
    log = job.get("Output_Path", "./").rpartition(":")[2]
    log = Path(log, f"{job['Job_Name']}.o{number}") if log.endswith("/") else Path(log)
    variables = {name: os.environ[name] for name in (args["v"] or "").split(",") if name}  # It inherits no others.
    variables |= {"PBS_O_WORKDIR": os.getcwd(), "PBS_JOBID": f"{number}.pbs"}
    job |= {"Output_Path": f"login:{log.resolve()}", "run_count": 0, "Submit_arguments": shlex.join(words)}
    (folder / f"{number}.json").write_text(json.dumps({"attributes": job, "variables": variables}))
    (folder / f"{number}.SC").write_text(text)
    print(f"{number}.pbs")


def qstat(folder, words):
    job = json.loads((folder / f"{words[-1].partition('.')[0]}.json").read_text())
    listed = ",".join(f"{name}={value}".replace(",", "\\,") for name, value in job["variables"].items())
    print(f"Job Id: {words[-1]}")
    for name, value in (job["attributes"] | {"Variable_List": listed}).items():
        print("\n\t".join(re.findall(".{1,78}", f"    {name} = {value}")))


def pbsnodes(folder, _words):
    print("node1                offline              its jobs go on")
    for path in folder.glob("*.dead"):
        if time.time() - path.stat().st_mtime > SECONDS_TO_NOTICE:
            print(f"{path.stem:20} state-unknown,down   node down: communication closed")


class Server:
    def __init__(self, lab, folder, env):
        """`env` is what a login shell has on every host."""
        self._lab, self.folder, self._env = lab, folder, env

    def job(self, number):
        return json.loads((self.folder / f"{number}.json").read_text())

    @contextlib.contextmanager
    def running(self, number, hosts, **changes):
        """Starts it, or starts it again as a requeue does. Its log appears only when it has ended."""
        from tests.cluster.labs import HERE
        from tests.support import background, script

        job, spool = self.job(number), self.folder / f"{number}.OU"
        job["attributes"]["run_count"] += 1
        (self.folder / f"{number}.json").write_text(json.dumps(job))
        chunk = dict(re.findall(r"(\w+)=(\d+)", job["attributes"]["Resource_List.select"]))
        threads = dict.fromkeys(("NCPUS", "OMP_NUM_THREADS"), chunk.get("ompthreads") or chunk.get("ncpus", 1))
        env = self._env | job["variables"] | threads | {"PBS_NODEFILE": script(f"nodes-{number}", "\n".join(hosts))}
        shell = ("env", "-i", *(f"{name}={value}" for name, value in (env | changes).items()), "bash", "-c")
        words = (HERE / "slurm-lab", "exec", hosts[0], *shell, f"bash {self.folder}/{number}.SC; exit")
        with background(*words, log=spool, env=self._lab.env) as process:
            try:
                yield process
            finally:
                print(spool.read_text()[-4000:])
        spool.replace(job["attributes"]["Output_Path"].partition(":")[2])

    def kill_node(self, host):
        self._lab.lab("kill-node", host)
        (self.folder / f"{host}.dead").touch()


if __name__ == "__main__":
    {"qsub": qsub, "qstat": qstat, "pbsnodes": pbsnodes}[sys.argv[2]](Path(sys.argv[1]), sys.argv[3:])
