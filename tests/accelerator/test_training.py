# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The cases and `start_run` on the simulated device, which refuses what CUDA refuses."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest

from tests.cases.reference import RECORD_GRADIENTS, assert_equal_to_plain
from tests.ranks import NAME_HOSTS, Job, host_per_rank
from tests.simulated import IN_A_FORKED_RANK, with_devices
from tests.support import DDP, FSDP, PIPELINE, losses_of, result_of, rows_of, script, seatrial

TINY = ("--hidden_width=64", "--intermediate_size=96", "--max_context_width=16", "--train_batch_size=2")
WITH_TF32 = "import torch; torch.set_float32_matmul_precision('high')\n"
ON_THE_HOST = """
from seatrial.models import parity
on_device = parity.gradients_of
parity.gradients_of = lambda model: {name: each.cpu() for name, each in on_device(model).items()}
"""
NO_GROUPED_FP32_ATTENTION = """
import torch.nn.functional as F
attend = F.scaled_dot_product_attention
def checked(queries, keys, *rest, **options):
    assert queries.shape[1] == keys.shape[1] or queries.dtype.itemsize == 2, "this takes quadratic memory"
    return attend(queries, keys, *rest, **options)
F.scaled_dot_product_attention = checked
"""


def simulated(size, *words, before="", env=None, devices=None):
    def each_env(rank):
        return {"SIM_DEVICES": devices or size} | ((env(rank) if callable(env) else env) or {})

    return Job(size, *words, before=IN_A_FORKED_RANK + before, env=each_env)


@pytest.mark.parametrize(
    "flags",
    [
        "--offload_activations=1 --cpu_offload=1 --tie_embeddings=1",
        "--tp=2 --offload_activations=1",
        "--tp=2 --sequence_parallel --offload_activations=1 --activation_checkpointing=1 --cpu_offload=1",
        "--model=moe_debug --ep=2 --cp=2 --activation_checkpointing=selective --offload_activations=1",
    ],
)
def test_offloading_and_every_parallelism_equal_one_process_on_the_cpu(flags):
    before = RECORD_GRADIENTS + ON_THE_HOST + NO_GROUPED_FP32_ATTENTION
    words = (FSDP, "--output_dir=out", "--bf16=0", "--max_steps=3", *TINY, *flags.split())
    simulated(2, *words, before=before).finish()
    result = result_of("out")
    assert (result["topology"]["device"], result["by_name"]["checkpoint"]["status"]) == ("sim", "PASS")
    assert {check["status"] for check in result["checks"]} <= {"PASS", "SKIP"}
    assert_equal_to_plain("out", steps=3)


def test_a_bf16_run_resumes_exactly():
    words = (FSDP, *TINY, "--checkpoint_freq=2", "--lr_decay_iters=4")
    simulated(2, *words, "--output_dir=whole", "--max_steps=4").finish()
    for steps in (2, 4):
        output = simulated(2, *words, "--output_dir=parts", f"--max_steps={steps}").finish()
    assert (
        "after step 2" in output and losses_of("parts") == losses_of("whole") and result_of("parts")["config"]["bf16"]
    )


LATE = """
import json, sys, torch, seatrial
with seatrial.start_run("out") as run:
    run.track(model=torch.nn.Linear(1, 1).to(run.device))
    label, returned = torch.zeros((), device=run.device), []
    for step in run.steps(6, save_every=3):
        is_bad = step == int(sys.argv[1]) and run.world.rank == 1
        row = run.log({"label": label.fill_(step)}, loss=label * float("nan" if is_bad else 1 + 2 * run.world.rank))
        run.log(second=label)
        returned.append(row and row["step"])
    print(json.dumps(returned))
"""


def test_a_row_is_read_a_step_late_with_its_own_values_and_no_nan_is_saved():
    assert simulated(2, LATE, 0).finish().count("[null, 1, 2, null, 4, 6]") == 2
    rows = [(row["step"], row["label"], row["loss"], row["loss_max"], row["second"]) for row in rows_of("out")]
    assert rows == [(step, step, 2 * step, 3 * step, step) for step in range(1, 7)]
    for bad, saved in ((3, []), (4, ["step-00000003"])):
        shutil.rmtree("out")
        simulated(2, LATE, bad, before=NAME_HOSTS, env=host_per_rank).finish(1)
        assert result_of("out")["by_name"]["nonfinite"]["hosts"] == ["wren1"] and rows_of("out")[-1]["step"] == bad
        assert [path.name for path in Path("out").glob("checkpoints/step-*")] == saved


def test_a_preset_adapts_to_the_devices_memory_and_trains_where_it_cannot_be_compiled():
    words = (FSDP, "--output_dir=out", "--activation_checkpointing=auto", "--compile=auto", "--max_steps=1")
    output = simulated(1, *words, "--train_batch_size=8", env={"SIM_MEMORY": 11 << 20}).finish()
    result = result_of("out")
    assert (result["config"]["activation_checkpointing"], result["config"]["compile"]) == (True, False)
    assert result["by_name"]["compile"]["status"] == result["by_name"]["memory"]["status"] == "WARN"
    assert "Global batch: 8 = 1 ranks x 1 x 8 accumulated" in output


def test_the_pipeline_equals_the_unsplit_model_where_the_image_turns_tf32_on():
    simulated(2, PIPELINE, "--output_dir=out", *TINY, "--max_steps=1", before=WITH_TF32).finish()
    assert [check["status"] for check in result_of("out")["checks"]] == ["PASS"] * 5


def test_ddp_trains_and_its_snapshot_moves_to_the_cpu():
    words = (DDP, "--dataset=digits", "--batch_size=128", "--output_dir=out")
    simulated(2, *words, "--total_epochs=2").finish()
    assert (
        result_of("out")["by_name"]["replicas"]["status"] == "PASS" and result_of("out")["topology"]["device"] == "sim"
    )
    Job(1, *words, "--total_epochs=3", "--device=cpu").finish()
    assert len(losses_of("out")) == 3


OWN_SCRIPT = """
import sys, torch, seatrial
with seatrial.start_run(sys.argv[1], seed=0) as run:
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    model = seatrial.distributed.wrap_model_for_ddp(layers.to(run.device))
    optimizer = torch.optim.Adam(model.parameters())
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(int(sys.argv[2]), save_every=2):
        loss = model(torch.randn(3, 4).to(run.device)).square().mean()
        loss.backward()
        optimizer.step(); optimizer.zero_grad()
        run.log(loss=loss)
"""


def test_a_users_script_resumes_with_the_same_losses_and_its_interpreter_ends():
    path = script("own.py", OWN_SCRIPT)
    simulated(2, path, "whole", 4).finish()
    simulated(2, path, "parts", 2).finish()
    seatrial("launch", "-n2", sys.executable, path, "parts", 4, env=with_devices(2))
    assert losses_of("parts") == losses_of("whole") and result_of("parts")["topology"]["device"] == "sim"


def test_ranks_that_share_a_device_are_refused_and_only_an_odd_host_is_named():
    words = ("import seatrial\nwith seatrial.start_run('out'): pass",)
    assert "2 ranks share one device" in simulated(2, *words, devices=1).finish(2)

    def two_hosts(rank):
        return host_per_rank(rank) | {"LOCAL_RANK": rank % 2, "LOCAL_WORLD_SIZE": 2, "SIM_DEVICES": 2 - rank // 2}

    named = "import os, socket; socket.gethostname = lambda: f\"wren{int(os.environ['RANK']) // 2}\"\n"
    simulated(4, *words, before=named, env=two_hosts).finish(1)
    assert result_of("out")["by_name"]["device"]["hosts"] == ["wren1"]


@pytest.mark.parametrize(
    ("fault", "check", "hosts"),
    [
        ("torch.ones(2) + torch.ones(2, device=run.device)", "error", []),
        ("raise torch.OutOfMemoryError('CUDA out of memory')", "memory", []),
        ("open('absent')", "storage", []),
        ("raise RuntimeError('CUDA error: uncorrectable ECC error encountered')", "device", ["wren1"]),
    ],
)
def test_only_what_no_program_can_cause_makes_a_host_a_suspect(fault, check, hosts):
    source = f"""
    import seatrial, torch
    with seatrial.start_run("out") as run:
        if run.world.rank:
            {fault}
        seatrial.distributed.gather(0)
    """
    output = simulated(2, source, before=NAME_HOSTS, env=host_per_rank).finish(1)
    found = result_of("out")["by_name"][check]
    assert found["hosts"] == hosts and "rank 1 on wren1" in found["detail"] and ("--exclude" in output) == bool(hosts)


def test_a_stuck_kernel_is_named_by_the_flight_recorder_though_all_counts_are_equal():
    """gloo records no start, so NCCL's view of the device is added to gloo's real record. The dumps are real."""
    source = """
    import json, time, seatrial, torch
    native = torch._C._distributed_c10d
    read = native._dump_fr_trace_json
    with seatrial.start_run("out", timeout=4, device="cpu") as run:
        torch.distributed.all_reduce(torch.ones(1))
        record = json.loads(read())
        record["entries"][-1] |= {"retired": False, "state": "scheduled" if run.world.rank == 1 else "started"}
        native._dump_fr_trace_json = lambda: json.dumps(record)
        time.sleep(100)
    """
    Job(3, source, before=NAME_HOSTS, env=host_per_rank).finish(1)
    check = result_of("out")["by_name"]["hang"]
    assert check["hosts"] == ["wren1"] and "stuck before gloo:all_reduce" in check["detail"]
    dumps = [pickle.loads(Path(f"out/flight-recorder/rank_{rank}").read_bytes()) for rank in range(3)]
    assert {dump["entries"][-1]["profiling_name"] for dump in dumps} == {"gloo:all_reduce"}


def test_gpus_that_a_cpu_build_leaves_idle_are_a_finding():
    as_cpu_build = "import torch; torch.accelerator.current_accelerator = lambda check_available=False: None\n"
    source, env = "import seatrial\nwith seatrial.start_run('out'): pass", {"SLURM_GPUS_ON_NODE": 8}
    assert "--device cpu" in Job(1, source, before=as_cpu_build, env=env).finish(2)
    in_agents = f"import sys\nif 'seatrial.probes.agent' in sys.orig_argv[:3]:\n    {as_cpu_build}"
    env["PYTHONPATH"] = script("site/sitecustomize.py", in_agents).parent
    result = json.loads(seatrial("test", "-n1", "--only=patterns", "--json", env=env, code=1).stdout)
    assert [(each["name"], each["hosts"]) for each in result["checks"] if each["status"] == "FAIL"] == [
        ("accelerators", [])
    ]


def test_the_benchmark_has_a_real_size_on_accelerators():
    for flags, model in (((), "medium"), (("--", "--device=cpu"), "debug")):
        assert (
            f"--model={model}"
            in seatrial("benchmark", "--dry-run", *flags, env={"SLURM_GPUS_ON_NODE": 2}).stdout.split()
        )
