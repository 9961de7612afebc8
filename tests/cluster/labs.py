# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
import os
import re
from pathlib import Path

from tests.support import run, wait_for

HERE = Path(__file__).parent
FASHION = Path("/usr/share/datasets/fashion-mnist")
SITE_BASE, SITE_TORCH = "lab/site:1", "2.13.0"
# Most of an install's time goes into compiling modules that nothing imports. Python compiles the rest as it goes.
NO_BYTECODE = {"PIP_COMPILE": 0}


def install(*packages):
    run(HERE / "apt-install.sh", *packages, timeout=1200)


class Slurm:
    def __init__(self, folder, nodes, gpus=0, *, cloud=False):
        self.env = {"LAB_DIR": str(folder), "PATH": f"{HERE}:{os.environ['PATH']}"}
        self._shape = (nodes, "--gpus", gpus, *(["--cloud"] if cloud else []))

    def __enter__(self):
        self.lab("up", *self._shape, timeout=900)
        return self

    def __exit__(self, *_):
        self.lab("down")

    def lab(self, *words, env=None, **options):
        return run(HERE / "slurm-lab", *words, env=self.env | (env or {}), **options)

    def restore(self):
        self.lab("run", "scancel", "--partition=lab")
        self.lab("up", *self._shape)
        wait_for(lambda: not self.lab("run", "squeue", "-h").stdout, "an empty queue")

    def submit(self, *words, cwd=".", env=None):
        return SlurmJob(self, self.lab("run", "sbatch", "--parsable", *words, cwd=cwd, env=env).stdout.strip())


class SlurmJob:
    def __init__(self, slurm, number):
        self.slurm, self.id = slurm, number
        self._log = self.field("StdOut").replace("%x", self.field("JobName")).replace("%j", number)
        self.runs = Path(self.field("WorkDir"), "runs")

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self.slurm.lab("run", "scontrol", "show", "job", self.id).stdout)[1]

    @property
    def output(self):
        return Path(self._log).read_text() if Path(self._log).exists() else ""

    @property
    def folder(self):
        (folder,) = self.runs.glob(f"*-{self.id}")
        return folder

    def _is_over(self):
        return not self.slurm.lab("run", "squeue", "-h", "-j", self.id).stdout

    def await_output(self, text):
        wait_for(lambda: text in self.output or self._is_over(), text, pause=0.3)
        assert text in self.output, self.output
        return self

    def finish(self, code=0):
        try:
            wait_for(self._is_over, f"job {self.id}", 600, pause=0.5)
        finally:
            print(self.output[-8000:])
        assert self.field("ExitCode") == f"{code}:0"
        return self
