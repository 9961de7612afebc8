# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""History, trackers, metrics, profiles and reports."""

import base64
import html
import json
import os
import pty
import re
import sqlite3
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import torch

import seatrial as package
from seatrial.results.metrics import read_rows
from seatrial.results.result import Check, Result
from seatrial.spec.hardware import published_peak_flops
from seatrial.training.profiler import covered
from tests.ranks import Job
from tests.support import DDP, FSDP, NOWHERE, free_port, result_of, rows_of, seatrial, serving, wait_for

DIGITS = (DDP, "--device=cpu", "--dataset=digits", "--checkpoint_path={output_dir}/s.pt", "--output_dir=out")
LLAMA = (FSDP, "--device=cpu", "--bf16=0", "--hidden_width=32", "--max_context_width=16", "--output_dir=out")


def test_history_reduces_across_ranks_and_splits_the_time():
    source = """
    import time, torch, seatrial
    rank = seatrial.setup_torch("cpu")
    history = seatrial.History("out", log_every=2)
    for step in range(1, 5):
        with history.timing("data"):
            time.sleep(0.05 * rank)
        history.count(samples=8)
        # A meta tensor cannot be read, so an unlogged step provably touches nothing.
        loss = torch.tensor(1.0 + 2 * rank, device="meta" if step % 2 else "cpu")
        history.update({"loss": loss, "n": step}, step=step)
    """
    Job(2, source).finish()
    rows = rows_of("out")
    assert [(row["step"], row["loss"], row["loss_min"], row["loss_max"], row["n"]) for row in rows] == [
        (2, 2, 1, 3, 2),
        (4, 2, 1, 3, 4),
    ]
    last = rows[-1]
    assert last["rank_data_seconds"][1] >= 0.05 and last["samples_per_second"] == pytest.approx(
        16 / last["step_seconds"]
    )
    assert last["step_seconds"] == pytest.approx(
        last["data_seconds"] + last["compute_seconds"] + last["checkpoint_seconds"]
    )


def test_history_survives_a_killed_run_and_keeps_each_step_once():
    history = package.History()
    for step in range(1, 6):
        history.update({"loss": float("nan") if step == 2 else step}, step=step)
    with open("metrics.jsonl", "a") as stream:
        stream.write('{"step": 6, "lo')
    package.History().update({"loss": 40}, step=4)
    assert [row["loss"] for row in rows_of(".")] == [1, None, 3, 40]
    assert [row["step"] for row in read_rows(Path("metrics.replaced.jsonl"))] == [4, 5]


def test_published_peaks_match_whole_words():
    names = (
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA L40S",
        "NVIDIA L40",
        "AMD Instinct MI250X",
    )
    assert [published_peak_flops(name, "bfloat16") for name in names] == [
        989e12,
        756e12,
        312e12,
        362e12,
        None,
        191.5e12,
    ]


def test_mlflows_default_store_gets_parameters_metrics_and_the_model_and_a_resume_continues_the_run():
    for epochs in (1, 2):
        Job(2, *DIGITS, "--use_mlflow", f"--total_epochs={epochs}").finish()
        assert result_of("out")["by_name"]["mlflow"]["status"] == "PASS"
    with sqlite3.connect("mlflow.db") as store:
        assert store.execute("select status from runs").fetchall() == [("FINISHED",)]
        assert store.execute("select value from params where key = 'batch_size'").fetchall() == [("32",)]
        assert store.execute("select step, value from metrics where key = 'loss' order by step").fetchall() == [
            (row["step"], row["loss"]) for row in rows_of("out")
        ]
    loaded = (
        "import mlflow.pytorch, torch;"
        f" print(mlflow.pytorch.load_model('{next(Path().rglob('MLmodel')).parent}')(torch.zeros(1, 784)).shape)"
    )
    assert "[1, 10]" in Job(1, loaded).finish()


def test_a_file_store_offline_wandb_and_tensorboard_work_and_keep_no_token():
    env = {"HF_TOKEN": "hf_madeup0123", "WANDB_API_KEY": "k" * 40, "HOME": Path.cwd()}
    Job(
        1,
        *LLAMA,
        "--max_steps=3",
        "--use_mlflow",
        "--tracking_uri=file:./mlruns",
        "--use_wandb",
        "--tensorboard_dir=out/board",
        "--peak_tflops_per_gpu=2",
        "--export_to=hf_madeup0123",
        env=env,
    ).finish()
    assert [result_of("out")["by_name"][name]["status"] for name in ("mlflow", "wandb", "tensorboard")] == ["PASS"] * 3
    assert result_of("out")["summary"]["mfu_basis"].startswith("stated peak of 2 TFLOP/s")
    assert (
        len(next(Path("mlruns").rglob("metrics/loss")).read_text().splitlines()) == 3 and not Path("mlflow.db").exists()
    )
    assert b"grad_norm" in next(Path("out").rglob("*.wandb")).read_bytes()
    for path in (path for folder in ("out", "mlruns") for path in Path(folder).rglob("*") if path.is_file()):
        assert b"hf_madeup0123" not in path.read_bytes() and b"k" * 40 not in path.read_bytes(), path


def test_tensorboard_shows_each_step_of_a_resumed_run_once():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    source = """
    import os, sys, time, torch, seatrial
    with seatrial.start_run("out", tensorboard_dir="board") as run:
        run.track(nothing=torch.nn.Linear(1, 1))
        for step in run.steps(5, save_every=2):
            run.log(loss=step + float(sys.argv[1]))
            if step == 3 and sys.argv[1] == "0.5":
                while not os.path.exists("out/checkpoints/step-00000002"):
                    time.sleep(0.05)
                sys.exit("it fails after its last checkpoint")
    """
    for offset, code in ((0.5, 1), (0, 0)):
        Job(1, source, offset).finish(code)
    (folder,) = Path("board").iterdir()
    events = EventAccumulator(str(folder)).Reload().Tensors("loss")
    shown = [(event.step, event.tensor_proto.float_val[0]) for event in events]
    assert (
        shown == [(row["step"], row["loss"]) for row in rows_of("out")] == [(1, 1.5), (2, 2.5), (3, 3), (4, 4), (5, 5)]
    )


def test_a_tracker_that_is_down_costs_one_warning():
    uri = NOWHERE.replace("//", "//me:sesame123@")
    output = Job(2, *DIGITS, "--total_epochs=2", "--use_mlflow", f"--tracking_uri={uri}").finish()
    assert (
        output.count("cannot log to mlflow") == 1
        and result_of("out")["by_name"]["mlflow"]["status"] == "WARN"
        and len(rows_of("out")) == 2
    )
    assert "sesame123" not in output + "".join(path.read_text() for path in Path("out").glob("*.json*"))


def test_a_sagemaker_arn_gets_signed_requests():
    """SageMaker is a loopback stand-in, and the credentials are made up."""
    arn, calls = "arn:aws:sagemaker:us-west-2:123456789012:mlflow-tracking-server/lab", []

    def answer(request):
        calls.append(
            (request.headers["Authorization"], request.headers["x-mlflow-sm-tracking-server-arn"], request.body)
        )
        body = {
            "experiment": {"experiment_id": "1", "name": "x"},
            "run": {"info": {"run_id": "r1"}, "data": {}},
            "run_info": {"run_id": "r1"},
        }
        return 200, json.dumps(body).encode(), {}

    with serving(answer) as (url, _):
        env = {
            "SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT": url,
            "AWS_ACCESS_KEY_ID": "MADEUPKEY",
            "AWS_SECRET_ACCESS_KEY": "madeupsecret",
            "AWS_PROFILE": None,
        }
        Job(1, *LLAMA, "--max_steps=2", "--use_mlflow", f"--tracking_uri={arn}", env=env).finish()
    assert result_of("out")["by_name"]["mlflow"]["status"] == "PASS" and any(b"grad_norm" in body for *_, body in calls)
    assert all(
        signature.startswith("AWS4-HMAC-SHA256 Credential=MADEUPKEY") and server == arn
        for signature, server, _ in calls
    )


def test_live_metrics_a_profile_and_a_report_of_a_running_job():
    port = free_port()
    flags = (
        f"--metrics_port={port}",
        "--metrics_textfile=node.prom",
        "--profile=2-3",
        "--profile_ranks=1",
        "--max_steps=9999",
        "--inject=slow:rank=1,step=4",
    )
    job = Job(2, *LLAMA, *flags).await_output("Batch 5 ")
    try:
        text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30).read().decode()
        assert 'seatrial_running{case="fsdp",run="out"} 1.0' in text and "seatrial_mfu{" in text
        assert float(re.search(r'seatrial_rank_data_seconds\{.*rank="1".*\} (.*)', text)[1]) >= 0.25
        wait_for(lambda: "seatrial_loss{" in Path("node.prom").read_text())
        shown = seatrial("report", "out").stdout
        assert "UNFINISHED" in shown and "tokens per second" in shown and "\x1b" not in shown
    finally:
        job.signal(15).finish(143)
    assert 'seatrial_running{case="fsdp",run="out"} 0.0' in Path("node.prom").read_text()
    (trace,) = Path("out/profile").glob("*.trace.json")
    assert trace.name == "rank1-steps2-3.trace.json" and json.loads(trace.read_text())["traceEvents"]
    share = re.search(r"of which (\d+)% in communication", Path("out/profile/rank1-steps2-3.txt").read_text())
    assert 0 < int(share[1]) <= 100 and covered([(0, 2), (1, 3), (5, 6)]) == 4


def test_a_profiler_that_is_off_starts_nothing(monkeypatch):
    monkeypatch.delattr(torch.profiler, "profile")
    with package.profile(enabled=False) as profiler:
        for _ in range(9):
            profiler.step()
    assert not Path("profile").exists()


def test_names_stay_text_on_the_page():
    odd = "<script>alert('$x^')</script>\x1b[2J"
    links = Check("links", "WARN", odd, [odd], data={"hosts": [odd[:9], "b"], "links": [[0, 1, 2.0, 9.0]]})
    attempt = {
        "attempt": 1,
        "hosts": [odd],
        "seconds": 1,
        "cause": odd,
        "blamed_hosts": [odd],
        "lost_seconds": 1,
        "next": "",
    }
    for name in ("a", "<b>"):
        Result("test", [links], {"flag": odd}, attempts=[attempt] * 2).write(Path(name))
        package.History(name).update({"loss": 1}, step=1)
    assert "\x1b" not in seatrial("report", "a", "<b>").stdout
    page = Path("a/report.html").read_text()
    assert (
        "<script" not in page
        and "<b>" not in page
        and odd in html.unescape(page)
        and "http" not in page.replace("http-equiv", "").split("base64")[0]
    )
    assert {"Loss", "Host to host: a", "Attempts: a"} <= set(re.findall("<h2>(.*?)</h2>", page))
    assert all(
        b"<svg" in base64.b64decode(picture) for picture in re.findall(r'src="data:image/svg\+xml;base64,(.*?)"', page)
    )


def test_a_terminal_shows_progress():
    ours, theirs = pty.openpty()
    code = "from seatrial.base.console import progress\nwith progress('tokenising', 2) as advance: advance(1)"
    subprocess.run(
        [sys.executable, "-c", code], stderr=theirs, env=os.environ | {"TERM": "xterm"}, timeout=60, check=True
    )
    assert re.search(rb"tokenising.*50%", os.read(ours, 1 << 16))
