# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""One job's life under the real MPICH, and a stand-in that behaves as OpenPBS was seen to."""

import contextlib
import json
import sys
from pathlib import Path

import psutil

from tests.cluster.labs import HERE, install
from tests.cluster.pbs import Server
from tests.cluster.test_mpi import SSH
from tests.support import result_of, run, script, seatrial, stand_ins, wait_for

TRAINING = """
import json, os, pathlib, time, torch, seatrial
with seatrial.start_run("out", device="cpu") as run:
    run.track(model=torch.nn.Linear(1, 1))
    for step in run.steps(10**6, save_every=0):
        facts = [run.world.size, os.environ.get("OMP_NUM_THREADS"), run.restarts.requeues, step]
        pathlib.Path("draft-" + run.world.host).write_text(json.dumps(facts))
        os.replace("draft-" + run.world.host, "on-" + run.world.host)
        time.sleep(0.05)
"""


def stepping(host):
    Path(f"on-{host}").unlink(missing_ok=True)
    return json.loads(wait_for(Path(f"on-{host}").read_text, f"a step on {host}", 100))


def ranks_of(program):
    return [each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[1:] == [str(program)]]


def test_a_job_outlives_a_node_saves_when_asked_and_leaves_no_rank_behind_its_first_node(slurm):
    install("mpich")
    state, program = Path("pbs").resolve(), script("train.py", TRAINING)
    state.mkdir()
    commands = {
        name: f'exec {sys.executable} {HERE / "pbs.py"} {state} {name} "$@"' for name in ("qsub", "qstat", "pbsnodes")
    }
    login = stand_ins(**commands, mpiexec='exec /usr/bin/mpiexec.mpich "$@"') | {"HOME": Path.cwd()}
    login |= {"HYDRA_LAUNCHER": "ssh", "HYDRA_LAUNCHER_EXEC": script("ssh", SSH), "LAB_DIR": slurm.env["LAB_DIR"]}
    server = Server(slurm, state, login)
    job = script("job.pbs", seatrial("render", program, "--target=pbs", "--", "--auto-retry").stdout)
    run("bash", "-c", f"qsub -N mine -o my.log -l select=2:ncpus=8:ompthreads=2 {job}", env=login)

    with server.running(1, ["node1", "node2"]) as first:
        assert stepping("node2")[:3] == [2, "2", 0]
        server.kill_node("node2")
        assert first.wait(200) == 1  # Well before the launcher's own patience of 600 s.
    second = server.job(2)["attributes"]
    assert (second["Job_Name"], second["Resource_List.select"]) == ("mine", "3:ncpus=8:ompthreads=2")

    hosts = ["node1", "node3", "login"]
    with server.running(2, hosts) as process:
        assert stepping("node3")[:3] == [2, "2", 0]
        Path("out/stop").touch()
        assert process.wait(100) == 138
    assert "node2" in Path("my.previous.log").read_text() and "stopped by SIGUSR1" in Path("my.log").read_text()
    assert result_of("out")["verdict"] == "INTERRUPTED" and list(Path("out/checkpoints").glob("step-*"))

    def set_link(how):
        slurm.lab("exec", "node1", "ip", "link", "set", "eth0", how)

    with server.running(2, hosts, ARGS="--patience=8s"), contextlib.ExitStack() as afterwards:
        assert stepping("node3")[2] == 1
        (far,) = (each for each in ranks_of(program) if each.environ()["RANK"] == "1")
        (launcher,) = (each for each in far.parents() if "--auto-retry" in each.cmdline())
        launcher.suspend()  # A host that dies says nothing more, and closes nothing.
        afterwards.callback(set_link, "up")
        set_link("down")
        wait_for(lambda: not far.is_running(), "the end of the other node's rank", 100)
