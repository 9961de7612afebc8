# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`seatrial benchmark`, with real ranks."""

import json
from pathlib import Path

import pytest

from tests.support import SEATRIAL, background, free_port, result_of, run, script, seatrial, snapshot_of, stand_ins

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

OWN = """
import seatrial
with seatrial.start_run("precious") as run:
    for step in run.steps(3):
        run.log(loss=1.0)
    run.summarise(ms_per_token=2.0)
"""


def test_the_shipped_cases_go_on_past_a_failure():
    killing = "import os, sys\nif sys.orig_argv[1].endswith('ddp.py'):\n    os.kill(os.getpid(), 9)\n"
    flags = ("--scale=1,2", "--repeats=1", "--json", "--output_dir=out", "--", "--device=cpu", "--hidden_width=32")
    env = {"PYTHONPATH": script("site/sitecustomize.py", killing).parent}
    printed = seatrial("benchmark", "ddp", "fsdp", "pipeline", *flags, env=env, code=1, timeout=500).stdout
    runs = {(each["name"], each["ranks"]): each for each in json.loads(printed)["summary"]["runs"]}
    assert {name: (runs[name, 1]["verdict"], runs[name, 2]["verdict"]) for name, _ in runs} == {
        "ddp": ("FAIL", "FAIL"),
        "fsdp": ("PASS", "PASS"),
        "fsdp-tp": ("SKIP", "PASS"),
        "fsdp-cp": ("SKIP", "PASS"),
        "fsdp-ep": ("SKIP", "SKIP"),
        "pipeline": ("PASS", "PASS"),
    }
    one, two = runs["fsdp", 1], runs["fsdp", 2]
    assert two["efficiency"] == pytest.approx(two["throughput"] / one["throughput"] / 2) and "efficiency" not in one
    assert "measured matmul peak" in two["mfu_basis"] and "checkpoint_seconds" in two["measures"]
    assert not list(Path("out").glob("*/checkpoints"))
    summary = Path("out/summary.md").read_text()
    assert summary.index("| FAIL | ddp x1 |") < summary.index("| fsdp-tp | 2 | PASS |")
    assert "fsdp-tp-2" in Path("out/report.html").read_text()


def test_pods_keep_in_step_past_a_failure_and_a_real_run_is_not_touched():
    for name, more in (("good", '[metrics]\nms_per_token = "Lower"'), ("mute", '[metrics]\nreward = "higher"')):
        script(f"{name}/train.py", OWN)
        script(f"{name}/case.toml", f'script = "train.py"\n{more}')
    script("precious/result.json", "mine")
    before = snapshot_of("precious")
    pods = {"PET_NNODES": "2", "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
    words = ("benchmark", "mute", "good", "--repeats=2", "--output_dir=out")
    with background(*SEATRIAL, *words, log="log", env=pods | {"PET_NODE_RANK": "1"}) as follower:
        seatrial(*words, env=pods, code=1)
        assert follower.wait(100) == 0
    result = result_of("out")
    assert "names the metric 'reward'" in result["by_name"]["mute x2"]["detail"]
    good = result["summary"]["runs"][1]
    assert (good["repeats"], good["unit"], good["conditions"]["nodes"]) == (2, "steps/s", "2")
    assert good["measures"]["ms_per_token"]["values"] == [2, 2] and snapshot_of("precious") == before


def test_a_rendered_pbs_job_gates_and_fails_on_a_warning_only_if_strict():
    """qstat is a stand-in."""
    script("mine/train.py", OWN + '    run.warn("odd", "something is")\n')
    script("mine/case.toml", 'script = "train.py"')
    job = script("job.pbs", seatrial("render", "benchmark", "--target=pbs", "--", "mine", "--repeats=1").stdout)
    env = stand_ins(qstat="") | {"PBS_NODEFILE": script("nodes", "localhost"), "PBS_O_WORKDIR": Path.cwd()}
    run(job, env=env | {"PBS_JOBID": "7.x", "ARGS": "--launcher=torchrun"})
    assert result_of("runs/benchmark-7")["by_name"]["mine x1: odd"]["status"] == "WARN"
    strict = {"PBS_JOBID": "8.x", "ARGS": "--launcher=torchrun --strict --auto-retry"}
    assert "tolerate_node_failures=all" in run(job, env=env | strict, code=1).stderr
    assert result_of("runs/benchmark-8")["by_name"]["strict"]["detail"] == "warned of: mine x1: odd"
