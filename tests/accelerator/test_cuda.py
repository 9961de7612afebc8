# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""torch's real CUDA code, on H100s that compute nothing. Values are chance, so no verdict on them is asserted."""

import json
import os
import sys
from pathlib import Path

import pytest

from seatrial.acceptance.checks import PROCEDURES
from seatrial.kit.pipeline import SCHEDULES
from tests import null_cuda
from tests.acceptance.hosts import on_hosts
from tests.null_cuda import SUPPLY_VALUES, with_null_gpus
from tests.support import DDP, FSDP, PIPELINE, ROOT, result_of, rows_of, run, script, seatrial

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.timeout(900),
    # CI must not pass without them.
    pytest.mark.skipif(
        bool(null_cuda.why_unavailable()) and "CI" not in os.environ, reason=null_cuda.why_unavailable() or ""
    ),
]
GIB = 1 << 30
TINY = ("--hidden_width=64", "--intermediate_size=96", "--max_context_width=16", "--train_batch_size=2")
LAYOUTS = (
    "",
    "--bf16=0 --sharding_strategy=hybrid --shard_size=1 --global_batch_size=8",
    "--tp=2 --offload_activations=1 --tie_embeddings=1",
    "--tp=2 --sequence_parallel --activation_checkpointing=1",
    "--cp=2 --activation_checkpointing=selective --validation_freq=2",
    "--cpu_offload=1",
    "--model=moe_debug",
    "--model=moe_debug --ep=2",
    "--model=debug --model_type=gpt_neox",
    "--fp8=1",
    "--compile=1",
)


def under_the_driver(*words, gpus=2):
    """Ranks fork from a server, which must start with the driver loaded. None may touch another's GPU."""
    return run(
        sys.executable, "-m", *words, env=with_null_gpus(gpus, exclusive=True) | {"PYTHONPATH": ROOT}, timeout=850
    ).stdout


def test_every_layout_trains_saves_and_resumes():
    starts = [
        [str(FSDP), *TINY, *flags.split(), "--lr_decay_iters=4", f"--max_steps={steps}", f"--output_dir=out-{number}"]
        for number, flags in enumerate(LAYOUTS)
        for steps in (2, 4)
    ]
    under_the_driver("tests.null_cuda.jobs", json.dumps(starts))
    for number, flags in enumerate(LAYOUTS):
        result = json.loads(Path(f"out-{number}/result.json").read_text())
        assert (result["topology"]["backend"], result["config"]["resumed_after_step"]) == ("nccl", 2), flags
        assert [row["step"] for row in rows_of(f"out-{number}")] == [1, 2, 3, 4], flags
        assert Path(f"out-{number}/checkpoints/step-00000004/seatrial.json").exists(), flags
        assert {"first loss", "no divergence", "checkpoint"} <= {check["name"] for check in result["checks"]}, flags


def test_the_ddp_and_pipeline_cases_run_to_their_verdicts():
    ddp = [str(DDP), "--dataset=digits", "--batch_size=256", "--total_epochs=2", "--output_dir=ddp"]
    pipeline = [str(PIPELINE), *TINY, "--max_steps=1", "--output_dir=pipeline"]
    under_the_driver("tests.null_cuda.jobs", json.dumps([ddp, pipeline]))
    assert len(rows_of("ddp")) == 2 and "replicas" in result_of("ddp")["by_name"]
    assert {row["schedule"] for row in rows_of("pipeline")} == set(SCHEDULES)


def measured_in(folder):
    """The probes that ran, none of which may have failed."""
    records = [json.loads(line) for line in Path(folder, "measurements.jsonl").read_text().splitlines()]
    measured = [each for each in records if "probe" in each]
    assert [(each["probe"], each["failure"]) for each in measured if each.get("failure")] == []
    return measured


def test_every_probe_runs_at_an_h100s_sizes_where_each_gpu_takes_only_one_process():
    in_agents = f"import sys\nif 'seatrial.probes.agent' in sys.orig_argv[:3]:\n    {SUPPLY_VALUES}"
    site = script("site/sitecustomize.py", f"import sys; sys.path += [{str(ROOT)!r}]\n{in_agents}").parent
    env = with_null_gpus(2, exclusive=True) | {"PYTHONPATH": site}
    # `accept` would stop at the first wrong value, and `test` goes on.
    alone = [name for name in PROCEDURES if name not in ("reach", "site", "storage", "links", "fabric", "recovery")]
    seatrial("test", "-n2", f"--only={','.join(alone)}", "--output_dir=test", env=env, code=1, timeout=850)
    seatrial("accept", "-n2", "--only=copies", "--output_dir=accept", env=env, code=None)
    (stack,) = (each["readings"][0] for each in measured_in("accept") if each["probe"] == "stack")
    assert len(stack["devices"]) == 2

    on_each_host = f"import sys; sys.path += [{str(ROOT)!r}]; os.environ.update({with_null_gpus(1)!r})\n"
    words = ("test", "-n1", "--device=cuda", "--only=reach,links,fabric")
    on_hosts(2, *words, on_each_host=on_each_host, code=None)

    measured = [each for folder in ("test", "accept", "out") for each in measured_in(folder)]
    modules = (path for path in (ROOT / "tools/seatrial/probes").glob("*.py") if "\ndef measure(" in path.read_text())
    # These two run a site's own commands and write files, and touch no device.
    assert {each["probe"] for each in measured} >= {path.stem for path in modules} - {"site", "storage"}
    load = next(each for each in measured if each["probe"] == "load")["readings"][0]
    assert {"the fp8 product", "attention as in training"} <= load["works"].keys()


def counts_of(ranks, *flags):
    return json.loads(under_the_driver("tests.null_cuda.step", ranks, FSDP, *flags, gpus=1).splitlines()[-1])


def test_a_step_of_llama_8b_waits_once_for_the_step_before_and_fits_without_recomputing():
    counts = counts_of(8, "--model=llama3_1_8b", "--logging_freq=1")
    assert counts["waits"] == 1 and counts["recompute"] is False and counts["allocated"] < 50.6 * GIB
    assert 1 <= counts["estimated"] / counts["reserved"] <= 1.1


@pytest.mark.parametrize(("flags", "waits"), [("--cp=2", 0), ("--model=moe_debug", 0), ("--model=moe_debug --ep=2", 2)])
def test_a_step_that_is_not_logged_waits_for_neither_the_device_nor_the_other_ranks(flags, waits):
    """Only the sizes of the experts' exchange must come to the host, once a layer."""
    counts = counts_of(2, *TINY, "--logging_freq=50", "--epochs=9", *flags.split())
    assert (counts["waits"], counts["waits for ranks"]) == (waits, 0)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(32, "--model=llama3_1_70b"), (8, "--model=llama2_7b"), (16, "--model=llama3_1_8b --tp=2 --compile=0")],
)
def test_the_estimate_is_a_little_above_what_the_allocator_reserves(ranks, flags):
    counts = counts_of(ranks, *flags.split())
    assert 1 <= counts["estimated"] / counts["reserved"] <= 1.1
