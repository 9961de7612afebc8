# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What users, schedulers and operators set around a launch. qstat and qsub are stand-ins."""

import json
import signal
import sys
from pathlib import Path

import pytest

from seatrial.base.errors import UsageError
from seatrial.cluster.machine import Machine
from seatrial.cluster.mpiexec import forwarding
from seatrial.launch import system as launch_system
from seatrial.launch.command import rank_line
from seatrial.launch.options import LaunchOptions
from seatrial.launch.placement import Placement
from seatrial.launch.system import system_of
from seatrial.protocol import JobContext
from tests.launch.test_command import SLURM, pbs, plan
from tests.ranks import Job
from tests.support import SEATRIAL, background, has_ended, result_of, run, script, seatrial, stand_ins, wait_for

QSTAT = """Job Id: 9.pbs
    Resource_List.filesystems = home:fl
\tare
    Resource_List.ncpus = 128
    Resource_List.select = 2:ncpus=64:ngpus=4
    Resource_List.walltime = 03:00:00
    tolerate_node_failures = all
    Variable_List = PBS_O_HOME=/home/a,ARGS=--scale 1\\,UNSENT=2,MINE=1,HF_TOKEN=hf_madeup,
\tAWS_SECRET_ACCESS_KEY=madeup,MIRROR=https://a:madeup@localhost
    Submit_arguments = -V -v HF_TOKEN job"""
WAITING = """
import os, time, seatrial
with seatrial.start_run("out", device="cpu") as run:
    for step in run.steps(3):
        run.say("stepping")
        while not os.path.exists("go"):
            time.sleep(0.05)
"""


@pytest.mark.parametrize(
    ("server", "host", "site"),
    [
        ("crux-pbs-0001.head.cm.crux.alcf.anl.gov", "x1000c0s0b0n0", "generic"),
        ("pbs.example.org", "x3550-01", "generic"),
        ("pbs", "polaris", "generic"),
        ("polaris-pbs-01.hsn.cm.polaris.alcf.anl.gov", "x3005c0s1b0n0", "polaris"),
        ("aurora-pbs-0001.hostmgmt.cm.aurora.alcf.anl.gov", "x4001c0s0b0n0", "aurora"),
    ],
)
def test_a_site_is_known_by_its_server_and_not_by_a_common_name(server, host, site):
    found, _, env = plan(pbs(host, "b") | {"PBS_JOBID": f"9.{server}"}, Machine(host, 64))
    assert (found, env.get("CCL_KVS_MODE")) == (site, "mpi" if site == "aurora" else None)


def test_a_sites_launcher_needs_no_scheduler():
    site = {"SEATRIAL_SITE": str(script("site.toml", '[ours]\nlauncher = "mpiexec"'))}
    assert plan(SLURM | site)[1].startswith("mpiexec ")


def test_pbs_own_thread_count_is_not_the_users():
    job = pbs("a", "b") | {"NCPUS": "208"}
    assert [plan(job | {"OMP_NUM_THREADS": n})[2].get("OMP_NUM_THREADS") for n in ("208", "4")] == [None, "4"]
    source = "import seatrial, torch; seatrial.setup_torch('cpu'); print('threads', torch.get_num_threads())"
    before = "import torch; torch.set_num_threads(208)"
    assert "threads 208" not in Job(1, source, env=job | {"OMP_NUM_THREADS": 208}, before=before).finish()


def test_a_resubmission_keeps_the_resources_and_variables_and_shows_no_new_secret():
    job = pbs("a", "b") | {"SEATRIAL_JOB_SCRIPT": str(script("job", "#PBS -l select=9:ncpus=8\n"))}
    job |= {"ARGS": "--scale 1,UNSENT=2", "MINE": "1", "UNSENT": "2", "NCCL_DEBUG": "INFO", "GITHUB_PAT": "madeup"}
    job |= {"HF_TOKEN": "hf_madeup", "AWS_SECRET_ACCESS_KEY": "madeup", "MIRROR": "https://a:madeup@localhost"}

    def resubmitted(qstat):
        scheduler = system_of(job | stand_ins(qstat=qstat, qsub='echo "${@:1:$#-1}"'), Machine("a")).scheduler
        return scheduler.start_over(["b"], JobContext()), scheduler.prepare_for_retries()

    assert resubmitted(f"echo '{QSTAT}'") == (
        "submitted job -l select=3:ncpus=64:ngpus=4 -l walltime=03:00:00 -l filesystems=home:flare"
        " -W tolerate_node_failures=all -v ARGS,MINE,HF_TOKEN,SEATRIAL_EXCLUDE",
        None,
    )
    line, warning = resubmitted("exit 1")
    assert line.endswith("select=3:ncpus=8 -v SEATRIAL_JOB_SCRIPT,ARGS,NCCL_DEBUG,SEATRIAL_EXCLUDE")
    assert "-W tolerate_node_failures=all" in warning


def test_open_mpi_is_told_every_variable_but_a_hosts_own():
    env = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HOSTNAME", "mine", "BASH_FUNC_x%%"), "1")
    assert list(forwarding("openmpi", env).values()) == ["CUDA_VISIBLE_DEVICES;mine"] and not forwarding("hydra", env)


def test_an_exported_master_holds_only_while_rank_zero_stays_put():
    system = system_of(SLURM | {"MASTER_ADDR": "n1-ib"}, Machine("n1"))
    lines = (rank_line(system, LaunchOptions(), Placement("srun", [host], 1), ["x"]) for host in ("n1", "n2"))
    assert [line.env.get("MASTER_ADDR") for line in lines] == ["n1-ib", None]


def test_what_an_operator_sets_for_torchrun_is_honoured_or_refused():
    pod = {"PET_NNODES": "3:3", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "head:23456", "PET_NODE_RANK": "1"}
    _, line, env = plan(pod | {"PET_NPROC_PER_NODE": "cpu", "PET_TEE": "3", "PET_MAX_RESTARTS": "0"}, Machine("n", 6))
    assert "--nproc-per-node=6 --nnodes=3 --node-rank=1 --master-addr=head --master-port=23456" in line
    assert {name for name in env if name.startswith("PET_")} == {"PET_TEE", "PET_MAX_RESTARTS"}
    assert "--nproc-per-node=5" in plan({"PET_NPROC_PER_NODE": "5"})[1]
    for change, advice in {
        ("PET_NNODES", "2:4"): "Make the least and the most replicas equal",
        ("PET_NODE_RANK", ""): "Set PET_NODE_RANK",
        ("PET_MAX_RESTARTS", "100"): "Set it to 0",
        ("PET_MODULE", "1"): "give the whole command",
        ("PET_NPROC_PER_NODE", "many"): "must be auto, gpu",
    }.items():
        with pytest.raises(UsageError, match=advice):
            plan(pod | dict([change]))


def test_nohup_holds_and_a_commands_own_timeout_is_not_ours():
    words = ("nohup", *SEATRIAL, "launch", "-n2", sys.executable, script("t.py", WAITING), "--timeout=0.001")
    with background(*words, log="log") as launcher:
        wait_for(lambda: "stepping" in Path("log").read_text())
        launcher.send_signal(signal.SIGHUP)
        Path("go").touch()
        assert launcher.wait(100) == 0
    Path("go").unlink()
    job = Job(1, WAITING, before="import signal; signal.signal(1, signal.SIG_IGN)", folders=["bare"])
    job.await_output("stepping").signal(signal.SIGHUP)
    Path("bare/go").touch()
    assert "Verdict: PASS" in job.finish()
    absent_master = {"PET_NNODES": 2, "PET_NODE_RANK": 1, "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": 9}
    assert "within 1 s" in seatrial("launch", "--patience=1", "x", "--timeout=0.001", env=absent_master, code=1).stderr


@pytest.mark.parametrize("value", ["^lo,docker", "lo,absent0"])
def test_a_wrong_interface_is_named_and_no_peer_is_blamed(value):
    output = Job(2, WAITING, env=lambda rank: {"GLOO_SOCKET_IFNAME": value if rank else None}).finish(2)
    assert output.count(f"GLOO_SOCKET_IFNAME={value} names no interface") == 1 and "lost contact" not in output


COUNT_OPENS = """
import json, os, shutil, sys
opened = []
sys.addaudithook(lambda event, about: event == "open" and opened.append(str(about[0])))
import many
print(json.dumps([sum(path.startswith(sys.argv[1]) for path in opened), many.VERSION, shutil.which("python")]))
"""


@pytest.mark.cluster
def test_staging_reads_nothing_of_the_shared_environment_and_is_reused_until_that_changes():
    shared, disk = Path("shared").resolve(), Path("local disk").resolve()
    run(sys.executable, "-m", "venv", "--without-pip", shared)
    (packages,) = shared.glob("lib/*/site-packages")
    script(packages / "ours.pth", "\n".join(filter(None, sys.path)))
    script(packages / "many.py", "VERSION = 1\n" + "".join(f"import part{n}\n" for n in range(50)))
    for number in range(50):
        script(packages / f"part{number}.py", "")
    program = script(shared / "bin/count", f"#!{shared}/bin/python\n{COUNT_OPENS}")

    def launched(*flags, code=0):
        done = run(shared / "bin/python", "-m", "seatrial", "launch", *flags, program, shared / "lib", code=code)
        return done.stderr if code else (*json.loads(done.stdout), "copying" in done.stderr)

    assert launched()[0] > 50
    opens, version, python, copied = launched("--stage", disk)
    assert (opens, version, copied) == (0, 1, True) and python.startswith(str(disk))
    assert launched(f"--stage={disk}") == (0, 1, python, False)
    (Path(python).parents[1] / (packages / "part7.py").relative_to(shared)).unlink()  # As a cleaner of /tmp does.
    assert launched("--stage", disk) == (0, 1, python, True)

    (packages / "many.py").unlink()
    for version, home in ((2, packages), (3, packages), (4, Path("elsewhere"))):
        script(home / f"many-{version}/__init__.py", f"VERSION = {version}")
    for version, target in ((2, "many-2"), (3, packages / "many-3"), (4, "../../../../elsewhere/many-4")):
        (packages / "many").unlink(missing_ok=True)
        (packages / "many").symlink_to(target)
        assert launched("--stage", disk)[:2] == (0, version)
    (archive,) = Path("cache/stage").rglob("*.tar")
    assert archive.stat().st_mode & 0o077 == 0
    assert "--stage failed on" in launched(f"--stage={program}", code=1)


def test_vitals_show_a_slow_device_and_the_ports_and_others_can_read_them():
    script("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE")
    script("sys/class/infiniband/mlx5_0/ports/1/counters/symbol_error", "7")
    planted = """
    import os, pathlib, time, torch
    from seatrial.cluster import ports
    ports.SYS, mm = pathlib.Path("sys"), torch.mm
    torch.mm = lambda *operands, **out: (time.sleep(0.05 * int(os.environ["RANK"])), mm(*operands, **out))[1]
    os.umask(0o077)
    """
    source = WAITING.replace('device="cpu"', 'metrics_textfile="m.prom"').replace('say("stepping")', "log(loss=1)")
    Path("go").touch()
    Job(2, source, before=planted).finish()
    lines = [line for line in Path("m.prom").read_text().splitlines() if "rank=" in line]
    values = {(line.partition("{")[0][9:], 'rank="1"' in line): float(line.split()[-1]) for line in lines}
    assert values["rank_probe_seconds", True] >= 0.4 and values["rank_probe_seconds", False] > 0
    assert (values["port_errors", False], values["ports_up", False]) == (7, 1) and ("ports_up", True) not in values
    assert Path("m.prom").stat().st_mode & 0o777 == 0o644 and result_of("out")["verdict"] == "PASS"


def test_a_keeper_ends_its_rank_when_its_parent_is_gone():
    keeper = f"{sys.executable} -m seatrial.launch.keeper sh -c 'echo $$ >rank; exec sleep 999'"
    with background("sh", "-c", f"{keeper}; exit", log="log") as parent:
        rank = int(wait_for(Path("rank").read_text))
        parent.kill()
    wait_for(lambda: has_ended(rank), "the end of the rank")


def test_a_container_job_counts_gpus_without_torch(monkeypatch):
    monkeypatch.setattr(launch_system, "has_device_files", lambda: True)
    monkeypatch.setattr(launch_system, "usable_gpu_files", lambda _env: 8)
    monkeypatch.setattr(sys, "executable", "/absent")
    assert launch_system.detect_system(LaunchOptions(container=["apptainer"])).accelerators == 8
