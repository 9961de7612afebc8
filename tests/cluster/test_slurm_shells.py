# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Each way to ask Slurm for nodes, tasks and GPUs, from each kind of shell.

Only Slurm knows these hosts' addresses. Each has 2 GPUs, and 4 cores of 2 threads.
"""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.cluster.labs import Slurm
from tests.support import DDP, SEATRIAL, result_of, script, stand_ins

OURS = shlex.join(SEATRIAL)
SHOW = "sh -c 'echo seen $SEATRIAL_HOST $RANK $WORLD_SIZE [$CUDA_VISIBLE_DEVICES]'"
# For 2 nodes: the ranks and the GPUs of each; or the option that the refusal tells the user to type.
REQUESTS = {
    "--exclusive": (2, "0,1"),
    "--exclusive --hint=nomultithread": (2, "0,1"),
    "--exclusive --gres=gpu:1": (2, "0,1"),
    "--gres=gpu:2 --cpus-per-task=4 --mem=2G": (2, "0,1"),
    "--gpus=4 --exclusive": (2, "0,1"),
    "--gpus=4 --ntasks-per-gpu=1": (2, "0,1"),
    "--gpus-per-node=2 --cpus-per-gpu=2 --mem-per-gpu=1G": (2, "0,1"),
    "--ntasks=4 --ntasks-per-node=2 --gpus-per-task=1 --distribution=cyclic": (2, "0,1"),
    "--gpus-per-socket=1 --sockets-per-node=2 --ntasks-per-node=2 --cpus-per-task=2": (2, "0,1"),
    "--ntasks-per-node=4 --mem-per-cpu=100M": (4, ""),
    "--gpus=3 --cpus-per-task=4": "--gpus-per-node",
    "--gpus-per-node=2 --threads-per-core=1": "--exclusive",
}
NOTEBOOK = "srun --nodes=1 --ntasks=1 --nodelist=node3 --ntasks-per-node=1 --gpus=1 --mem-per-cpu=50M --cpu-bind=cores"
SHELLS = {
    "sbatch": "sbatch --output=out {request} {job}",
    "salloc": "salloc {request} {job} >out 2>&1",
    "srun --pty": "script -qec 'srun {request} --pty {first_task_only}' out",
    "sbatch from a step": NOTEBOOK + " sbatch --output=out {request} {job}",
    "salloc from a step": NOTEBOOK + " salloc {request} {job} >out 2>&1",
}


@pytest.fixture(scope="module")
def cloud(scratch):
    with Slurm(scratch / "slurm-cloud", 3, gpus=2, cloud=True) as lab:
        yield lab


@pytest.fixture
def lab(cloud):
    cloud.restore()
    return cloud


def in_shell(lab, shell, request, line, env=None):
    """The exit code and the output of `line`."""
    job = script("job", f"#!/bin/sh\n{line}\necho exit code $?\n")
    first_task_only = script("shell", f'#!/bin/sh\n[ "$SLURM_PROCID" != 0 ] || {job}\n')
    Path("out").write_text("")
    words = SHELLS[shell].format(request=request, job=job, first_task_only=first_task_only)
    until_it_ends = "for _ in $(seq 900); do grep -q 'exit code' out && break; sleep 0.1; done"
    lab.lab("run", "sh", "-ec", f"{words}; {until_it_ends}", env=env)
    output = Path("out").read_text()
    return int(re.findall(r"exit code (\d+)", output)[-1]), output


def assert_ran_on(hosts, ranks, gpus, output):
    seen = sorted(re.findall(r"^seen (\S*) (\d+) (\d+) \[(.*)\]", output, re.MULTILINE))
    size = len(hosts) * ranks
    assert seen == [(hosts[rank // ranks], str(rank), str(size), gpus) for rank in range(size)], output
    assert "warning:" not in output, output


@pytest.mark.parametrize("shell", SHELLS)
def test_each_request_runs_on_all_its_hosts_or_is_refused_with_what_to_type(lab, shell):
    for request, expected in REQUESTS.items():
        code, output = in_shell(lab, shell, f"--nodes=2 --nodelist=node[1-2] {request}", f"{OURS} launch {SHOW}")
        if isinstance(expected, str):
            assert code == 2 and expected in output and "seen" not in output, (request, output)
        else:
            assert code == 0, (request, output)
            assert_ran_on(["node1", "node2"], *expected, output)


def test_a_step_takes_its_share_of_the_jobs_total_and_the_guard_stands(lab):
    guard = "sh -c 'until squeue -hs -j $SLURM_JOB_ID -o %j | grep -q guard; do sleep 0.2; done'"
    for request in ("--gpus=6 --exclusive", "--gpus-per-node=2 --cpus-per-gpu=2", "--gpus=6 --ntasks-per-gpu=1"):
        line = f"{OURS} launch --auto-retry --spares 1 {SHOW} && {OURS} launch timeout 30 {guard}"
        code, output = in_shell(lab, "sbatch", f"--nodes=3 {request}", line)
        assert code == 0, output
        assert_ran_on(["node1", "node2"], 2, "0,1", output)


def test_a_step_on_one_of_the_jobs_nodes_must_say_which_it_means(lab):
    def from_a_notebook(options):
        notebook = script("notebook", f"#!/bin/sh\n{OURS} launch {options} {SHOW}\n")
        return in_shell(lab, "salloc", "--nodes=2 --exclusive", f"srun --nodes=1 --ntasks=1 {notebook}")

    code, output = from_a_notebook("")
    assert code == 2 and "--nodes 2" in output and "seen" not in output
    assert_ran_on(["node1", "node2"], 2, "0,1", from_a_notebook("--nodes 2")[1])
    assert len(re.findall(r"^seen +\d 3 ", from_a_notebook("--nodes 1 -n 3")[1], re.MULTILINE)) == 3

    code, output = in_shell(lab, "sbatch", "--nodes=1 : --nodes=1", f"{OURS} launch {SHOW}")
    assert code == 2 and "seen" not in output


def test_the_last_task_of_an_array_keeps_to_its_own_hosts(lab):
    line = f"[ $SLURM_JOB_ID = $SLURM_ARRAY_JOB_ID ] || {{ sleep 5; exit; }}; {OURS} launch {SHOW}"
    code, output = in_shell(lab, "sbatch", "--array=0-1 --open-mode=append --nodes=1 --exclusive", line)
    assert code == 0 and len(re.findall(r"^seen node\d \d 2 ", output, re.MULTILINE)) == 2, output


def test_a_step_that_slurm_refuses_blames_no_host(lab):
    """The real srun, which a site's wrapper gives an option that no step of this job can have."""
    env = stand_ins(srun='exec /usr/bin/srun --ntasks-per-gpu=1 "$@"')
    env["PATH"] += f":{lab.env['PATH']}"
    line = f"{OURS} launch --auto-retry --spares 1 true"
    code, output = in_shell(lab, "sbatch", "--nodes=3 --exclusive", line, env)
    (folder,) = Path("runs").iterdir()
    assert code == 1 and [each["blamed_hosts"] for each in result_of(folder)["attempts"]] == [[]], output
    assert "--exclude" not in output
    for command in ("doctor", "accept --device=cpu --output_dir=accepted"):
        code, output = in_shell(lab, "salloc", "--nodes=2 --exclusive", f"{OURS} {command}", env)
        assert code == 2 and "Slurm refuses the step" in output and "--exclude" not in output, output


def test_hosts_whose_names_do_not_resolve_train_and_pass(lab):
    own_group = "import torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier()"
    training = f"{sys.executable} {DDP} --device=cpu --dataset=digits --total_epochs=1"
    training += " --checkpoint_path={output_dir}/snapshot.pt"
    lines = (
        f'{OURS} launch -n1 {sys.executable} -c "{own_group}; import os; os._exit(0)"',
        f"{OURS} accept -n1 --device=cpu --only=reach,collectives --json --output_dir=accepted >accepted.json",
    )
    under_srun = (
        f"srun --ntasks-per-node=1 {training} --output_dir=plain",
        f"srun --ntasks-per-node=1 {OURS} launch -n1 {training} --output_dir=a-launcher-each",
    )
    for shell, each in {"sbatch from a step": lines, "sbatch": under_srun}.items():
        code, output = in_shell(lab, shell, "--nodes=2 --nodelist=node[1-2]", " && ".join(each))
        assert code == 0, output
    for folder in ("plain", "a-launcher-each", "accepted"):
        assert result_of(folder)["topology"]["hosts"] == ["node1", "node2"]
    checks = {each["name"]: each["status"] for each in json.loads(Path("accepted.json").read_text())["checks"]}
    assert [checks[name] for name in ("names", "port", "reach")] == ["PASS"] * 3
