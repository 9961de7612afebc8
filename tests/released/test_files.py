# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What the release wrote opens whole, and resumes to the losses that the release reached."""

import json
import re
from pathlib import Path

import pytest

from seatrial.results.folder import read_description
from seatrial.results.metrics import read_rows
from seatrial.results.result import read_result
from seatrial.spec.case import Case
from seatrial.spec.preset import Preset
from seatrial.spec.records import load
from seatrial.training.checkpoint_files import defect, read_metadata
from tests.ranks import Job
from tests.support import DDP, FSDP, PIPELINE, flip_a_bit, losses_of, result_of, rows_of, seatrial

# A snapshot of the narrowest model on offer takes 8 MB.
NARROW = "import runpy; case = runpy.run_path({!r}); case['WIDTHS']['debug'] = 16; case['main']()"
FLAGS = {
    "ddp": "--dataset=digits --total_epochs=4 --checkpoint_path={output_dir}/snapshot.pt",
    "fsdp": "--model=copies/tiny.toml --bf16=0",
    "pipeline": "--model=copies/tiny.toml --schedule=1f1b --max_steps=8",
}


def holds(new, old):
    """Whether `new` has all of `old`. It may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("whose", ["shipped", "copied"])
@pytest.mark.parametrize(("case", "shipped"), [("ddp", DDP), ("fsdp", FSDP), ("pipeline", PIPELINE)])
def test_a_stopped_run_resumes_with_the_same_losses(case, shipped, whose):
    path = shipped if whose == "shipped" else Path("copies", shipped.name).resolve()
    program = NARROW.format(str(path)) if case == "ddp" else path
    before, stopped = rows_of(case), result_of(case)
    output = Job(2, program, "--device=cpu", f"--output_dir={case}", *FLAGS[case].split()).finish()
    result = result_of(case)
    assert "Resuming" in output and "warning" not in output.lower()
    assert result["verdict"] == "PASS" and result["config"]["resumed_after_step"] >= before[-1]["step"]
    assert result["config"].keys() >= stopped["config"].keys()
    assert result["by_name"].keys() >= stopped["by_name"].keys() - {"interrupted"}
    assert rows_of(case)[: len(before)] == before and rows_of(case)[-1].keys() >= before[-1].keys()
    # Another CPU rounds differently.
    assert losses_of(case) == pytest.approx(json.loads(Path("losses.json").read_text())[case], rel=1e-4)


def test_a_released_checkpoint_is_verified_as_far_as_its_own_crcs_go():
    path = max(Path("fsdp/checkpoints").glob("step-*"))
    assert defect(path, 0) is None
    entry = max(read_metadata(path).storage_data.values(), key=lambda each: each.length)
    flip_a_bit(path / entry.relative_path, entry.offset + entry.length // 2)
    assert defect(path, 0) == f"{entry.relative_path} has changed since it was saved"


def test_results_descriptions_and_rows_open_whole():
    for folder in map(Path, ("ddp", "fsdp", "pipeline", "retried", "test")):
        assert holds(json.loads(read_result(folder).to_json()), json.loads((folder / "result.json").read_text()))
    for path in Path().glob("*/run.json"):
        assert read_description(path.parent) == json.loads(path.read_text())
    for path in Path().glob("*/*.jsonl"):
        assert [row | {"format": 1} for row in read_rows(path)] == list(map(json.loads, path.read_text().splitlines()))
    report = seatrial("report", "retried", "fsdp", "test", "--output", "report.html").stdout
    assert "INTERRUPTED" in report and "died of signal 9" in Path("report.html").read_text()


def test_a_launcher_counts_on_from_the_released_attempts():
    earlier = result_of("retried")["attempts"]
    run_id = json.loads(Path("retried/attempts.jsonl").read_text().splitlines()[0])["run_id"]
    flags = ("--device=cpu", "--dataset=digits", "--total_epochs=1", "--output_dir=retried")
    seatrial("run", "ddp", *flags, env={"SEATRIAL_RUN_ID": run_id, "SEATRIAL_ATTEMPT": 2})
    attempts = result_of("retried")["attempts"]
    assert holds(attempts[:2], earlier) and [each["attempt"] for each in attempts] == [1, 2, 3]


def test_toml_files_open():
    preset, case = load(Path("copies/llama3_2_1b.toml"), Preset), load(Path("copies/case.toml"), Case)
    assert (preset.model.num_layers, preset.model.tie_embeddings, preset.launch.hyperpod) == (16, True, True)
    assert (case.script, [each.rank_multiple for each in case.benchmarks]) == ("train.py", [1, 2])
    job = seatrial("render", "ddp", "--target", "pbs", "--site", "copies/site.toml").stdout
    assert "#PBS -q gpu" in job and "#PBS -l filesystems=home:scratch" in job


def test_the_apis_example_goes_on_from_its_checkpoint():
    example = re.search(r"```python\n(.*?)```", Path("copies/api.md.txt").read_text(), re.DOTALL)[1]
    check = """
assert checkpointer.load("out/checkpoints/step-00000010") == {"note": {"best": [0.5, None]}, "step": 10}
assert [state["step"] for state in optimizer.state.values()] == [10, 10]
"""
    before = rows_of("out")
    Job(1, example + check).finish()
    assert rows_of("out")[:2] == before and [row["step"] for row in rows_of("out")] == [5, 10, 15, 20]
