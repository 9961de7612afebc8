# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""PBS. Its ranks are started by whichever mpiexec the site has."""

import re
from pathlib import Path

import msgspec

from seatrial.cluster.hostfile import read_hostfile
from seatrial.cluster.schedulers.scheduler import Scheduler, ask
from seatrial.cluster.variables import Env, job_context
from seatrial.protocol import JobContext

_RANK_VARIABLES = ("RANK", "PMI_RANK", "PALS_RANKID", "OMPI_COMM_WORLD_RANK")


class Pbs(Scheduler):
    name = "pbs"
    submit_command = "qsub"
    launcher = "mpiexec"

    @classmethod
    def detect(cls, env: Env, hostname: str) -> "Pbs | None":
        if not env.get("PBS_NODEFILE"):
            return None
        path = Path(env["PBS_NODEFILE"])
        # PBS keeps the file on the first node only, and a launched rank has no need of it.
        if not path.exists() and any(name in env for name in _RANK_VARIABLES):
            return cls(env, [hostname], "this host (it has no PBS_NODEFILE)", cls.job_id_in(env))
        slots = read_hostfile(path)
        return cls(env, list(slots), "PBS_NODEFILE", cls.job_id_in(env), slots)

    @classmethod
    def job_id_in(cls, env: Env) -> str | None:
        return re.sub(r"\W+", "_", env.get("PBS_JOBID", "").partition(".")[0]).strip("_") or None

    def start_over(self, bad_hosts: list[str], context: JobContext) -> str | None:
        """PBS cannot exclude a host, and only operators may rerun a job.

        So the new one asks for enough nodes to do without the bad ones, and its launcher leaves them out.
        """
        env, ours = self.env, job_context(self.env)
        if ours.job_script is None:
            return None
        words = ["qsub", "-V", "-l", f"select={len(self.hosts) + len(bad_hosts)}"]
        for flag, name in (("-A", "PBS_ACCOUNT"), ("-q", "PBS_O_QUEUE")):
            words += [flag, env[name]] if env.get(name) else []
        following = msgspec.structs.replace(context, exclude=",".join(filter(None, (ours.exclude, *bad_hosts))))
        passed = {name: value for name, value in env.items() if not name.startswith("PBS_")} | following.encode()
        return f"submitted job {ask(*words, ours.job_script, env=passed, cwd=env.get('PBS_O_WORKDIR'))}"
