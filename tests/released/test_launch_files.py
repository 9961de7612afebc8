# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The release's launch files still run. srun and mpiexec are stand-ins that start one real rank on this host."""

import socket
import sys
from pathlib import Path

import pytest

from tests.manifests import pod_templates, substituted
from tests.support import free_port, result_of, run, script, stand_ins

SHORT = ["--device=cpu", "--dataset=digits", "--total_epochs=1"]
# Drops the launcher's own options: the rank's command starts at the interpreter.
ONE_RANK = """
[[ $1 == --version ]] && {{ echo HYDRA; exit; }}
echo "$0" >> launchers
until [[ $1 == */bin/python* ]]; do shift || exit; done
exec env {} "$@"
"""


@pytest.fixture
def job_env():
    srun = ONE_RANK.format("SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_LOCALID=0 SLURM_STEP_ID=0")
    mpiexec = ONE_RANK.format("PMI_RANK=0 PMI_SIZE=1 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1")
    return stand_ins(srun=srun, mpiexec=mpiexec, scontrol="", sinfo="", squeue="") | {"SEATRIAL_VENV": sys.prefix}


def assert_trained(folder):
    assert result_of(folder)["verdict"] == "PASS" and Path(folder, "snapshot.pt").is_file()


def test_the_sbatch_file(job_env):
    env = job_env | {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "localhost"}
    run("bash", "copies/1.venv-train.sbatch", *SHORT, env=env)
    assert_trained("runs/ddp-7")
    assert Path("launchers").read_text().endswith("srun\n")


def test_the_pbs_file(job_env):
    nodes = script("nodes", socket.gethostname() + "\n")
    env = {"PBS_JOBID": "8.server", "PBS_NODEFILE": nodes, "PBS_O_WORKDIR": Path.cwd(), "ARGS": " ".join(SHORT)}
    run("bash", "copies/train.pbs", env=job_env | env | {"MASTER_ADDR": "127.0.0.1"})
    assert_trained("runs/ddp-8")
    assert Path("launchers").read_text().endswith("mpiexec\n")


def test_the_manifests_command_line_with_the_copied_script():
    (pod,) = pod_templates(substituted(Path("copies/ddp-job.yaml"), NUM_NODES=1, GPU_PER_NODE=0))
    (container,) = pod["spec"]["containers"]
    words = container["command"] + container["args"]
    for in_the_image, here in {"/opt/seatrial": sys.prefix, "/workspace": "copies", "/local/": ""}.items():
        words = [word.replace(in_the_image, here) for word in words]
    env = {variable["name"]: variable["value"] for variable in container["env"]}
    run(*words, *SHORT, env=env | {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port()})
    assert_trained("runs/ddp")
