# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A slow disk or loader is no hang and costs no save, and a real hang beside one is still named."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch

from seatrial.results import metrics
from tests.ranks import NAME_HOSTS, Job, host_per_rank
from tests.support import DDP, PIPELINE, background, has_ended, result_of, script, wait_for
from tests.training.test_start_run import job, saved_steps, training

# Rank 0's disk takes longer than the timeout over the file that completes a save.
SLOW_DISK = r"""
import os, re, time
def fsync(file, quick=os.fsync):
    if os.environ["RANK"] == "0" and re.search(r"(saved|seatrial.json).*tmp", os.readlink(f"/proc/self/fd/{file}")):
        time.sleep(7)
    quick(file)
os.fsync = fsync
"""
OWN_STORE = """
import os, time, seatrial
class Store:
    step = 0
    def save(self, step):
        if os.environ["RANK"] == "0":
            with open("saved.tmp", "w") as file:
                os.fsync(file.fileno())
            os.rename("saved.tmp", "saved")
    def wait(self): pass
with seatrial.start_run("out", device="cpu", timeout=5) as run:
    run.save_with(Store())
    for step in run.steps():
        run.log(loss=1)
"""
FLAGS = ("--device=cpu", "--timeout=5", "--output_dir=out")
STORES = {
    "snapshot": (
        DDP,
        *FLAGS,
        "--dataset=digits",
        "--total_epochs=5000",
        "--save_every=1000",
        "--checkpoint_path=saved",
    ),
    "turns": (PIPELINE, *FLAGS, "--max_steps=5000", "--hidden_width=32", "--max_context_width=16", "--schedule=1f1b"),
    "tracked": (
        "import seatrial, torch\nfrom torch import nn\nif True:" + training("run.log(loss=1)", "", "timeout=5"),
    ),
    "own": (OWN_STORE,),
}


def test_every_store_finishes_its_save_on_a_slow_disk():
    """All at once, since they mostly sleep."""
    jobs = {}
    for name, words in STORES.items():
        jobs[name] = running = Job(2, *words, before=SLOW_DISK, folders=[name, name])
        running.while_running(Path(name, "out/metrics.jsonl").exists, "a step", pause=0.05)
        running.signal(signal.SIGUSR1, rank=1)
    for name, running in jobs.items():
        running.finish(138)
        assert result_of(f"{name}/out")["verdict"] == "INTERRUPTED", name
        assert Path(name, "saved").exists() or saved_steps(f"{name}/out"), name
    assert torch.load("snapshot/saved")["DATA_STATE"]["step"] > 0


READING = """
from torchdata.stateful_dataloader import StatefulDataLoader
kind, pause, last = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])

class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        for sample in range(1000):
            time.sleep(pause * int(os.environ["RANK"]))
            yield sample

with seatrial.start_run(kind, device="cpu", timeout=5) as run:
    batches = run.batches((StatefulDataLoader if kind == "stateful" else DataLoader)(Samples()))
    for step in run.steps(last):
        run.log(loss=next(batches))
"""


@pytest.mark.cluster
def test_a_loader_may_look_long_for_its_place_but_may_not_stand_still():
    def both(pause, last):
        options = {"env": host_per_rank, "before": NAME_HOSTS}
        return {kind: job(2, READING, kind, pause, last, **options) for kind in ("stateful", "plain")}

    for running in both(0, 40).values():
        running.finish()
    for kind, running in both(0.2, 41).items():
        running.finish()
        assert metrics.last_row(Path(kind, "metrics.jsonl"))[0]["loss"] == 40
    for kind, running in both(999, 42).items():
        running.finish(1)
        assert result_of(kind)["by_name"]["hang"]["hosts"] == ["wren1"]


def test_rewinding_the_metrics_is_no_hang_however_long_it_takes():
    job(2, training("run.log(loss=loss)", "2")).finish()
    with open("out/metrics.jsonl", "a") as rows:
        rows.write('{"step": 3}\n')
    slow = SLOW_DISK.replace("seatrial.json", "metrics.jsonl")
    job(2, training("run.log(loss=loss)", "3", "timeout=5"), before=slow).finish()
    assert not list(Path("out").glob(".*"))


WITH_WORKERS = """
import sys, torch, seatrial
if __name__ == "__main__":
    with seatrial.start_run("out", device="cpu") as run:
        methods = ("fork", "spawn", "forkserver")
        loaders = [torch.utils.data.DataLoader(range(10**6), num_workers=1, multiprocessing_context=m) for m in methods]
        sources = [run.batches(loader) for loader in loaders]
        for step in run.steps():
            run.log(loss=sum(next(each) for each in sources))
            run.say("stepping")
"""


def test_a_signal_to_all_of_a_ranks_processes_costs_no_save_however_its_workers_began():
    number = signal.SIGUSR1
    with background(sys.executable, script("t.py", WITH_WORKERS), log="log", start_new_session=True) as rank:
        wait_for(lambda: "stepping" in Path("log").read_text() or rank.poll())
        family = psutil.Process(rank.pid).children(recursive=True)
        for process in family:  # The workers first, so that a death would come before the save.
            process.send_signal(number)
        count = Path("log").read_text().count("stepping")
        wait_for(lambda: Path("log").read_text().count("stepping") > count + 50 or rank.poll())
        os.killpg(rank.pid, number)
        assert rank.wait(100) == 128 + number, Path("log").read_text()[-3000:]
    assert saved_steps()
    wait_for(lambda: all(has_ended(process.pid) for process in family), "the workers' end")
