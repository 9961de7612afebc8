# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What the proof runs. Each step takes the runner and its own name, and returns its checks."""

import importlib.metadata
import importlib.util
import json
import os
import re
import socket
import statistics
import sys
from dataclasses import replace

from seatrial.results.result import FAIL, PASS, SKIP, Check, read_result
from tests.proof.runner import StepFailed
from tests.support import DDP, FSDP, PIPELINE, ROOT, SEATRIAL, free_port, script

SMALL = ("--max_steps=8", "--max_context_width=32", "--bf16=0", "--global_batch_size=4")
MIXTURE = (*SMALL, "--model=moe_debug", "--activation_checkpointing=selective")
DIGITS = ("--dataset=digits", "--total_epochs=2", "--checkpoint_path={output_dir}/snapshot.pt")
STAGES = ("--max_steps=2", "--max_context_width=32")
RETRYING = (*SEATRIAL, "launch", "-n1", "--auto-retry=1")
# On a shared device, `patterns` would take the memory that the other rank needs, and speeds mean nothing.
CHECKS = "--only=collectives,fabric,ddp,fsdp,tp,cp,ep,pipeline,bf16,checkpoint"
TORCHTITAN = "0.3."
"""Its configuration changes with every release. This one runs on the pinned torch."""


def case(*words, **options):
    return lambda runner, name: runner.case(name, *words, **options)


def grouped_experts(runner, name):
    """Only bf16 takes the grouped product, so its losses are those of the loop in fp32 but for rounding."""
    checks = runner.case(name, FSDP, *MIXTURE, "--bf16=1")
    ours, plain = (read_result(runner.folder / each).summary["loss"] for each in (name, "experts"))
    return [*checks, Check.of(f"{name}: losses", abs(ours / plain - 1) < 0.02, f"{ours:.4f}, and {plain:.4f} in fp32")]


def hang(runner, name):
    flags = (*SMALL, "--timeout=15", "--inject=hang:rank=1,step=4", f"--output_dir={runner.folder / name}")
    runner.on_two_ranks(name, "launch", sys.executable, FSDP, *flags, code=1)
    found = [check.detail for check in runner.result_of(name).checks if check.status == FAIL]
    is_named = any("rank 1 on" in detail and "rank 0 on" not in detail.splitlines()[0] for detail in found)
    return [Check.of(name, is_named, f"rank 1 hung, and the run said: {' '.join(found)[:300]}")]


def test(runner, name):
    runner.on_two_ranks(name, "test", CHECKS, f"--output_dir={runner.folder / name}", code=None, seconds=120)
    return _its_checks(runner, name)


def bit_flip(runner, name):
    """The device's own kernel runs, and then the lowest bit of one of its results is flipped now and then."""
    chained = [path for folder in sys.path if os.path.exists(path := os.path.join(folder, "sitecustomize.py"))][:1]
    chained.append(str(ROOT / "tests/cluster/silicon/sitecustomize.py"))
    hook = script(runner.folder / "hook/sitecustomize.py", f"for path in {chained}: exec(open(path).read(), {{}})")
    env = {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(hook.parent), os.environ.get("PYTHONPATH")))),
        "LAB_BAD_SILICON": json.dumps([socket.gethostname(), ["mm", "addmm"], "torch.bfloat16", 0.3, 0]),
        "LAB_BAD_DEVICE": runner.device,
    }
    words = ("test", "-n1", "--only=compute", f"--output_dir={runner.folder / name}")
    runner.run(name, *SEATRIAL, *words, env=env, code=None)
    said = next(check for check in runner.result_of(name).checks if check.name == "compute")
    is_told = said.status == FAIL and "bf16" in said.detail
    return [
        Check.of(name, is_told, f"bits of bf16 products were flipped, and `compute` said {said.status}: {said.detail}")
    ]


def accept(runner, name, budget, only):
    """With its count of devices, as a scheduler's job has it, so that it plans for them."""
    words = ("accept", "--local", f"--budget={budget}", *only, f"--output_dir={runner.folder / name}")
    env = {"SEATRIAL_GPUS_PER_NODE": runner.devices, "NCCL_DEBUG_FILE": ""}
    runner.run(name, *SEATRIAL, *words, env=env, code=None, seconds=budget)
    runner.result.summary["inventory"] = runner.result_of(name).summary.get("inventory")
    return _its_checks(runner, name)


def nvml(runner, name):
    runner.run(name, sys.executable, "-m", "tests.proof.nvml", runner.folder / "nvml.json")
    recorded = json.loads((runner.folder / "nvml.json").read_text())
    if recorded["health"] is None:
        return [Check.not_applicable(name, "this host has no NVIDIA driver")]
    return [Check(name, PASS, f"{len(recorded['calls'])} answers are recorded")]


def speed(runner, name, model):
    """The profile comes last, so that it costs the median little."""
    flags = ("--dataset=builtin", "--tokenizer=bytes", "--max_steps=12", "--checkpoint_freq=0", "--profile=11-12")
    return runner.case(name, FSDP, f"--model={model}", *flags)


def stock_recipe(runner, name):
    if not importlib.util.find_spec("transformers"):
        return [Check(name, SKIP, "it needs transformers")]
    stock = json.loads(_rival(runner, name, "stock_fsdp.py").splitlines()[-1])
    return [_beside_ours(runner, name, stock)]


def torchtitan(runner, name):
    if not importlib.util.find_spec("torchtitan"):
        return [Check(name, SKIP, f"it is not installed. For its speed: pip install 'torchtitan=={TORCHTITAN}*'")]
    if not (version := importlib.metadata.version("torchtitan")).startswith(TORCHTITAN):
        return [Check(name, SKIP, f"it is {version}, and our recipe is for {TORCHTITAN}x")]
    speeds = [
        float(each.replace(",", "")) for each in re.findall(r"tps: ([\d,]+)", _rival(runner, name, "stock_titan.py"))
    ]
    return [_beside_ours(runner, name, {"tokens_per_second": statistics.median(speeds[1:])})]


def _rival(runner, name, file):
    if not any(check.name == "speed" and check.status == PASS for check in runner.result.checks):
        raise StepFailed("it copies the settings of the step `speed`, which has not passed")
    alone = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return runner.run(name, sys.executable, ROOT / "tests/benchmarks" / file, runner.folder / "speed", env=alone)


def _beside_ours(runner, name, theirs):
    ours = runner.result_of("speed").summary
    return Check(
        name, PASS, "; ".join(f"{key} {ours[key]:,.0f} against its {theirs[key]:,.0f}" for key in theirs), data=theirs
    )


def _its_checks(runner, name):
    return [replace(check, name=f"{name}: {check.name}") for check in runner.result_of(name).checks]


# Those of one group judge no speed and need none of the group, so they may share the device.
PLAIN = {"fsdp": case(FSDP, *SMALL), "experts": case(FSDP, *MIXTURE), "nvml": nvml}
VARIED = {
    "test": test,
    "compile": case(FSDP, *SMALL, "--compile", like="fsdp"),
    "ddp": case(DDP, *DIGITS, ranks=2),
    "shards": case(FSDP, *SMALL, ranks=2, like="fsdp"),
    "replicas": case(FSDP, *SMALL, "--sharding_strategy=hybrid", "--shard_size=1", ranks=2, like="fsdp"),
    "tp": case(FSDP, *SMALL, "--tp=2", "--sequence_parallel", ranks=2, like="fsdp"),
    "cp": case(FSDP, *SMALL, "--cp=2", ranks=2, like="fsdp"),
    "ep": case(FSDP, *MIXTURE, "--ep=2", ranks=2, like="experts"),
    "pipeline": case(PIPELINE, *STAGES, ranks=2),
    "grouped-experts": grouped_experts,
    "offload": case(FSDP, *SMALL, "--cpu_offload=1", "--offload_activations=1", like="fsdp"),
    "resume": case(FSDP, *SMALL, "--checkpoint_freq=2", "--inject=kill:rank=0,step=6", launcher=RETRYING, like="fsdp"),
    "hang": hang,
    "bit-flip": bit_flip,
}
# They need more memory than ours, and their failure is no fault of seatrial's.
RIVALS = {"stock-recipe": stock_recipe, "torchtitan": torchtitan}
