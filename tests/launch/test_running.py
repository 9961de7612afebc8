# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`seatrial launch` with real processes, through torchrun."""

import json
import signal
import sys
from pathlib import Path

import pytest

from seatrial.base.errors import Failure
from seatrial.cluster.machine import Machine
from seatrial.launch.blame import RankState, blame
from seatrial.launch.system import System, system_of
from seatrial.protocol import JobContext
from tests.ranks import Job
from tests.support import (
    FSDP,
    SEATRIAL,
    background,
    free_port,
    has_ended,
    losses_of,
    result_of,
    script,
    seatrial,
    stand_ins,
    wait_for,
)

STOCK = """
import json, os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(int(os.environ["JOB"]))
dist.all_reduce(total)
names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
seen = [total.item(), sys.argv[1:], *map(os.environ.get, names)]
open(f"{os.environ['JOB']}-{dist.get_rank()}", "w").write(json.dumps(seen))
dist.destroy_process_group()
"""


def gone(pid_files):
    pids = [int(path.read_text()) for path in pid_files]
    return pids and wait_for(lambda: all(map(has_ended, pids)), "the processes to end", 20)


def test_two_torchrun_scripts_at_once_get_their_own_ports_and_their_words_unchanged():
    words, port = ["$$", "${local_rank}", "a b", "--n", "$HOME"], str(free_port())
    line = [*SEATRIAL, "launch", "-n", 2, sys.executable, script("stock.py", STOCK), *words]
    with (
        background(*line, log="a.log", env={"JOB": "1"}) as one,
        background(*line, log="b.log", env={"JOB": "10", "MASTER_PORT": port}) as other,
    ):
        assert (one.wait(120), other.wait(120)) == (0, 0), Path("a.log").read_text()
    first, second = (json.loads(Path(name).read_text()) for name in ("1-1", "10-0"))
    assert first[:6] == [2, words, "1", "1", "2", "127.0.0.1"] and first[6] != port
    assert second == [20, words, "0", "0", "2", "127.0.0.1", port]
    assert "distributed.torchrun" in Path("a.log").read_text() and not Path("runs").exists()


def test_the_exit_code_is_the_failed_ranks_and_no_process_is_left():
    shell = "sleep 300 & echo $! >pid$RANK; while [ ! -s pid0 ]; do sleep 0.1; done; [ $RANK = 1 ] && exit 7; wait"
    done = seatrial("launch", "-n", 2, "bash", "-c", shell, code=7)
    assert "rank 1 on" in done.stderr and "Traceback" not in done.stderr
    assert gone(Path().glob("pid*"))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_to_the_launcher_ends_every_rank(number, code):
    with background(
        *SEATRIAL, "launch", "-n", 2, "bash", "-c", "echo $$ >pid$RANK; exec sleep 300", log="log"
    ) as launcher:
        wait_for(lambda: Path("pid0").read_text() and Path("pid1").read_text())
        launcher.send_signal(number)
        assert launcher.wait(60) == code
        assert gone(Path().glob("pid*"))


LATE_HANDLER = """
import os, pathlib, signal, time
rank = os.environ["RANK"]
signal.signal(signal.SIGTERM, lambda *_: (pathlib.Path(f"saved{rank}").touch(), os._exit(143)))
if rank == "0":
    signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path("told0").touch())
pathlib.Path(f"up{rank}").touch()
while not (rank == "1" and os.path.exists("go on")):
    time.sleep(0.05)
signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path("told1").touch())
time.sleep(300)
"""


def test_the_time_limits_notice_waits_for_a_handler_and_kills_no_rank_that_has_none():
    with background(*SEATRIAL, "launch", "-n3", sys.executable, script("t.py", LATE_HANDLER), log="log") as launcher:
        wait_for(lambda: len(list(Path().glob("up*"))) == 3)
        launcher.send_signal(signal.SIGUSR1)
        wait_for(Path("told0").exists)
        Path("go on").touch()
        wait_for(Path("told1").exists)
        launcher.terminate()
        launcher.wait(60)
    assert len(list(Path().glob("saved*"))) == 3


@pytest.mark.cluster
def test_a_slow_save_outlasts_torchruns_thirty_seconds():
    shell = "trap 'sleep 33; touch saved$RANK; exit 143' TERM; touch up$RANK; sleep 300 & wait"
    with background(*SEATRIAL, "launch", "-n", 2, "bash", "-c", shell, log="log") as launcher:
        wait_for(lambda: len(list(Path().glob("up*"))) == 2)
        launcher.terminate()
        assert launcher.wait(120) == 143
    assert len(list(Path().glob("saved*"))) == 2


def test_usage_errors_and_repeated_failures_are_not_retried():
    seatrial("launch", "--auto-retry", "bash", "-c", "echo >>usage; exit 2", code=2)
    done = seatrial("launch", "--auto-retry", 5, "bash", "-c", "echo >>same; exit 3", code=3)
    assert (Path("usage").read_text(), Path("same").read_text()) == (
        "\n",
        "\n\n",
    ) and "same failure came twice" in done.stderr
    result = result_of(*Path("runs").iterdir())
    assert result["verdict"] == "FAIL" and [each["exit_code"] for each in result["attempts"]] == [3, 3]


def test_a_killed_rank_is_named_and_the_retry_equals_an_undisturbed_run():
    flags = ["--max_steps=12", "--checkpoint_freq=3", "--bf16=0", "--device=cpu"]
    Job(2, FSDP, *flags, "--output_dir=calm").finish()
    seatrial("run", "FSDP", *flags, "-n", 2, "--auto-retry", "--inject", "kill:rank=1,step=8")
    (folder,) = Path("runs").iterdir()
    result, (failed, finished) = result_of(folder), result_of(folder)["attempts"]
    assert result["verdict"] == "PASS" and result["config"]["resumed_after_step"] in (3, 6)
    assert (
        "rank 1 on" in failed["cause"]
        and failed["lost_seconds"] > 0
        and failed["blamed_hosts"]
        and finished["cause"] is None
    )
    assert losses_of(folder) == pytest.approx(losses_of("calm"), rel=1e-6)


def test_the_launcher_writes_the_verdict_when_rank_0_dies_and_says_a_usage_error_once():
    done = seatrial(
        "run",
        "ddp",
        "-n",
        2,
        "--device=cpu",
        "--dataset=digits",
        "--inject=kill:rank=0,step=3",
        "--output_dir=out",
        code=1,
    )
    assert result_of("out")["verdict"] == "FAIL" and "rank 0 on" in result_of("out")["by_name"]["killed"]["detail"]
    assert "Traceback" not in done.stderr
    done = seatrial("run", "ddp", "-n", 2, "--total_epoch", 1, code=2)
    assert done.stderr.count("Did you mean --total_epochs?") == 1


def test_nobody_at_the_endpoint_names_both_sides():
    pod = {
        "PET_NNODES": 2,
        "PET_NODE_RANK": 1,
        "PET_MASTER_ADDR": "127.0.0.2",
        "PET_MASTER_PORT": (port := free_port()),
    }
    assert f"found nobody at 127.0.0.2:{port}" in seatrial("launch", "--patience", 1, "true", env=pod, code=1).stderr


def test_node_0_hosts_the_store_under_a_name_that_is_not_its_own():
    pod = {"PET_NNODES": "2", "PET_MASTER_ADDR": "127.0.0.2", "PET_MASTER_PORT": str(free_port()), "JOB": "1"}
    line = [*SEATRIAL, "launch", sys.executable, script("stock.py", STOCK)]
    with (
        background(*line, log="log", env=pod | {"PET_NODE_RANK": "1"}) as one,
        background(*line, log="log", env=pod | {"PET_NODE_RANK": "0"}) as zero,
    ):
        assert (zero.wait(120), one.wait(120)) == (0, 0), Path("log").read_text()
    assert json.loads(Path("1-1").read_text())[0] == 2


def test_blame_goes_to_the_cause_and_not_its_echo():
    echo = RankState(0, "a", True, 1.0, exit_code=1, failure=Failure("lost contact", kind="peer"))
    for culprit in (
        RankState(1, "b", True, exit_code=-9, heard=2),
        RankState(1, "b", True, lost="vanished"),
    ):
        assert blame([echo, culprit], []).hosts == ["b"]
    own_error = blame([echo, RankState(1, "b", True, exit_code=5, heard=2)], [])
    assert (own_error.origin, own_error.hosts) == ("b", [])
    assert blame([RankState(0, "a", True, lost="vanished"), RankState(1, "b")], []).hosts == ["b"]
    assert blame([echo, RankState(1, "b", True, exit_code=-15, ended_by_us=True)], ["c"]).hosts == ["c"]


def test_pbs_resubmits_with_room_to_leave_the_host_out():
    """qsub is a recording stand-in: no PBS server can be installed."""
    env = stand_ins(qsub='echo "$* | $SEATRIAL_EXCLUDE $SEATRIAL_RUN_ID" >asked; echo 10.pbs')
    env |= {
        "PBS_NODEFILE": str(script("nodes", "a\nb\n")),
        "PBS_JOBID": "9.pbs",
        "PBS_ACCOUNT": "proj",
        "SEATRIAL_JOB_SCRIPT": "train.pbs",
    }
    system: System = system_of(env, Machine("a"))
    assert system.scheduler.start_over(["b"], JobContext(run_id="9")) == "submitted job 10.pbs"
    assert Path("asked").read_text() == (
        "-l select=3 -A proj -v SEATRIAL_JOB_SCRIPT,SEATRIAL_RUN_ID,SEATRIAL_EXCLUDE train.pbs | b 9\n"
    )
    script("nodes", "a\nb\nc\n")
    assert "a,c " in seatrial("launch", "--dry-run", "x", env=env | {"SEATRIAL_EXCLUDE": "b"}).stdout.replace(":1", "")
