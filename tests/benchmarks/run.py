# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`make bench`: ours and a baseline take turns, and the medians, spread and ratios are printed."""

import argparse
import gzip
import importlib.metadata
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from seatrial.distributed.device import CPU, cpu_fact, device_name, has_native_bf16
from seatrial.models import matmul
from tests import null_cuda
from tests.cluster.labs import FASHION
from tests.proof.steps import TORCHTITAN
from tests.support import FSDP, ROOT, SEATRIAL, free_port, result_of, rows_of, run, script, seatrial

HERE = Path(__file__).parent
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
ON_TWO = ("-n", 2, "--device=cpu")
LLAMA = ["--vocab_size=32000", "--hidden_width=256", "--num_layers=4", "--num_heads=8"]
LLAMA += ["--num_key_value_heads=2", "--intermediate_size=1024"]
LLAMA += ["--max_context_width=512", "--train_batch_size=4", "--lr=1e-4", "--checkpoint_freq=0"]
TINY = ("--hidden_width=32", "--num_layers=1", "--max_context_width=16", "--bf16=0", "--checkpoint_freq=0", "--lr=1e-2")
STEPS = 6
START_UP_SIZES, MOST_RANKS = (8, 16, 32, 64, 128), 32_768
GROWTHS = {
    "most sockets of another rank": math.log2,
    "requests to the store": lambda size: size * math.log2(size),
    "KiB to and from the store": lambda size: size * math.log2(size),
    "files of rank 0": float,
    "KiB to and from rank 0": float,
}
WITHOUT_ONEDNN = """
import runpy, sys
from seatrial.models import matmul
matmul._PREFERS_ONEDNN = False
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print([time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024])
"""


def ours(case, *flags):
    folder = tempfile.mkdtemp(dir=".")
    seatrial("run", case, *ON_TWO, *flags, f"--output_dir={folder}", timeout=900)
    return folder


def as_on_other_cpus(case, *flags):
    folder, program = tempfile.mkdtemp(dir="."), script("without_onednn.py", WITHOUT_ONEDNN)
    seatrial(
        "launch", "-n2", sys.executable, program, case, "--device=cpu", *flags, f"--output_dir={folder}", timeout=900
    )
    return folder


def printed(*words, env=None):
    return json.loads(run(*words, env=env, timeout=900).stdout.splitlines()[-1])


def cost(*words, env=None):
    """Seconds and peak MiB of one process. It starts from a small one, since a child inherits its parent's peak."""
    return printed(sys.executable, "-c", MEASURE, *words, env=env)


def times_of(words, *marks):
    """Seconds from the start to each of `marks` in the output, in turn."""
    began, times = time.perf_counter(), []
    with subprocess.Popen(
        list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            if len(times) < len(marks) and marks[len(times)] in line:
                times.append(time.perf_counter() - began)
    assert process.returncode == 0 and len(times) == len(marks), words
    return times


# Each section yields (what, ours, baseline or None) for one round.
def ddp():
    source = Path(os.environ.get("FASHION_MNIST_DIR", FASHION))
    if not source.is_dir():
        sys.exit(f"{source} is missing. Install Debian's dataset-fashion-mnist, or set FASHION_MNIST_DIR.")
    Path("FashionMNIST/raw").mkdir(parents=True, exist_ok=True)
    for path in source.glob("*.gz"):
        Path("FashionMNIST/raw", path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    flags = ("--dataset=fashion-mnist", "--data_dir=.", "--total_epochs=4")
    flags += ("--checkpoint_path={output_dir}/s.pt", f"--output_dir={tempfile.mkdtemp(dir='.')}")
    speeds = []
    # From outside, as a user would time it: three whole epochs, with all that comes between them.
    for line in ((*SEATRIAL, "run", "ddp", *ON_TWO, *flags), (*TORCHRUN, HERE / "stock_ddp.py", ".")):
        first, last = times_of(line, "[RANK 0] Epoch 0", "[RANK 0] Epoch 3")
        speeds.append(3 * 60_000 / (last - first))
    yield "DDP samples/s", *speeds


def against_transformers(what, *model, bf16):
    flags, name = (*LLAMA, *model, f"--bf16={bf16}", f"--max_steps={STEPS}"), "bf16" if bf16 else "fp32"
    if bf16 and not has_native_bf16(CPU):
        print("bf16 is left out: this CPU only emulates it", file=sys.stderr)
        return
    folder = ours("fsdp", *flags)
    summary, stock = result_of(folder)["summary"], printed(*TORCHRUN, HERE / "stock_fsdp.py", folder)
    yield f"{what} share of the matmul peak, {name}", summary["mfu"], None
    yield f"{what} tokens/s, {name}", summary["tokens_per_second"], stock["tokens_per_second"]
    if matmul._PREFERS_ONEDNN and not bf16:
        plain = result_of(as_on_other_cpus(FSDP, *flags))["summary"]
        yield f"{what} tokens/s, fp32, without oneDNN", plain["tokens_per_second"], stock["tokens_per_second"]
        yield f"{what} share of the matmul peak, fp32, without oneDNN", plain["mfu"], None
    yield f"{what} peak MiB a rank, {name}", summary["peak_memory_bytes"] / 2**20, stock["peak_memory_bytes"] / 2**20


def fsdp():
    yield from against_transformers("FSDP", bf16=0)


def bf16():
    yield from against_transformers("FSDP", bf16=1)


def experts():
    for precision in (0, 1):
        yield from against_transformers(
            "Mixtral", "--model=moe_debug", "--num_local_experts=8", "--ep=2", bf16=precision
        )


def commands():
    yield "seatrial --help, s", cost(*SEATRIAL, "--help")[0], None
    yield "seatrial render --check, s", cost(*SEATRIAL, "render", "--check")[0], None
    yield "seatrial doctor, s", cost(*SEATRIAL, "doctor")[0], None
    yield "seatrial test -n 2, s", cost(*SEATRIAL, "test", *ON_TWO)[0], None


def recovery():
    line = (
        *SEATRIAL,
        "run",
        "fsdp",
        *ON_TWO,
        "--bf16=0",
        "--max_steps=12",
        "--checkpoint_freq=3",
        "--auto-retry",
        "--inject=kill:rank=1,step=8",
    )
    first_step, killed, next_step = times_of(line, "Batch 1 ", "injecting kill", "Batch ")
    yield "launch to first step, s", first_step, None
    yield "kill to next step, s (baseline: launch to first step)", next_step - killed, first_step


def checkpoint():
    seconds = printed(*TORCHRUN, HERE / "checkpoint_stall.py")
    yield "stall for a 1.5 GB checkpoint, s (baseline: synchronous)", seconds["ours"], seconds["synchronous"]


def logging():
    everything = ("--use_mlflow", "--use_wandb", f"--metrics_port={free_port()}", "--metrics_textfile=node.prom")
    # On a tiny model, since the cost of a step's logging would drown in a real step's noise.
    milliseconds = []
    for flags in (everything, ("--logging_freq=500",)):
        times = {row["step"]: row["time"] for row in rows_of(ours("fsdp", *TINY, "--max_steps=1500", *flags))}
        milliseconds.append(times[1500] - times[500])
    yield "a tiny step with all logging on, ms (baseline: none)", *milliseconds


def scaling():
    def corpus(times):
        path = script("corpus.jsonl", (json.dumps({"text": "a line of text " * 66}) + "\n") * 20_000 * times)
        return cost(sys.executable, FSDP, "--prepare", f"--dataset={path}")

    def steps(times):
        return cost(sys.executable, FSDP, *TINY, "--device=cpu", f"--max_steps={300 * times}")

    def hosts(times):
        return cost(
            *SEATRIAL,
            "launch",
            "--dry-run",
            "x",
            env={"SLURM_JOB_NODELIST": f"n[1-{1000 * times}]", "SLURM_JOB_ID": "1"},
        )

    for name, measure in (("a 20 MB corpus", corpus), ("300 steps", steps), ("a dry run on 1,000 hosts", hosts)):
        once, tenfold = measure(1), measure(10)
        yield f"10 x {name}, s (baseline: 1 x)", tenfold[0], once[0]
        yield f"10 x {name}, MiB (baseline: 1 x)", tenfold[1], once[1]


def under_the_null_driver(*words, gpus=1):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = null_cuda.with_null_gpus(gpus) | {"PYTHONPATH": path, "HF_HUB_OFFLINE": 1, "HF_DATASETS_CACHE": "datasets"}
    return json.loads(run(sys.executable, "-m", *words, env=env, timeout=1800).stdout.splitlines()[-1])


def start_up():
    counts = {size: under_the_null_driver("tests.benchmarks.start_up", size, "cuda", gpus=8) for size in START_UP_SIZES}
    for what, growth in GROWTHS.items():
        for size in START_UP_SIZES:
            yield f"{what}, at {size} ranks", counts[size][what], None
        # By the law that it should follow. The smaller sizes show whether it does.
        line = statistics.linear_regression(
            [growth(size) for size in START_UP_SIZES], [counts[size][what] for size in START_UP_SIZES]
        )
        yield f"{what}, projected to {MOST_RANKS:,} ranks", line.intercept + line.slope * growth(MOST_RANKS), None


def gpu_step():
    flags = ("--model=llama3_1_8b", "--activation_checkpointing=0", f"--output_dir={tempfile.mkdtemp(dir='.')}")
    ours, theirs = under_the_null_driver("tests.null_cuda.step", 8, FSDP, *flags), {}
    if importlib.util.find_spec("torchtitan") and importlib.metadata.version("torchtitan").startswith(TORCHTITAN):
        theirs = under_the_null_driver("tests.benchmarks.titan_step")
    else:
        print(f"torchtitan is left out: it needs pip install 'torchtitan=={TORCHTITAN}*'", file=sys.stderr)
    counted = {"waits": "waits for the device", "launches": "kernels", "blas_calls": "cuBLAS calls"}
    for name, what in (counted | {"collectives": "collectives"}).items():
        yield f"a step of Llama 3.1 8B: {what}", ours[name], theirs.get(name)
    for name in ("allocated", "reserved", "estimated"):
        yield f"a step of Llama 3.1 8B: GiB {name}", ours[name] / 2**30, theirs.get(name, 0) / 2**30


COUNTS = (start_up, gpu_step)
"""These time nothing, so one round tells all."""
SECTIONS = {
    section.__name__: section
    for section in (ddp, fsdp, bf16, experts, commands, recovery, checkpoint, logging, scaling, *COUNTS)
}


def spread(values):
    digits = 0 if max(values) >= 100 else 2
    if len(values) == 1:
        return f"{values[0]:,.{digits}f}"
    return "{:,.{d}f} ({:,.{d}f} to {:,.{d}f})".format(statistics.median(values), min(values), max(values), d=digits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: {' '.join(SECTIONS)}")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if strangers := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(strangers)}")
    generation = f"family {cpu_fact('cpu family')}, model {cpu_fact('model')}"
    print(
        f"{device_name(CPU)} ({generation}), {os.cpu_count()} cores; median (least to most) of {args.rounds} rounds\n"
    )
    print("| measure | seatrial | baseline | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(
            OMP_NUM_THREADS="1",
            SEATRIAL_CACHE=folder,
            WANDB_MODE="offline",
            WANDB_ERROR_REPORTING="false",
            MLFLOW_DISABLE_TELEMETRY="true",
        )
        for name in args.sections or SECTIONS:
            section = SECTIONS[name]
            if section in COUNTS and (cause := null_cuda.why_unavailable()):
                print(f"{name} is left out: {cause}", file=sys.stderr)
                continue
            repeats = 1 if section in COUNTS else args.rounds
            for rounds in zip(*(list(section()) for _ in range(repeats)), strict=True):
                (what, *_), mine, theirs = zip(*rounds, strict=True)
                compared = (
                    f"{spread(theirs)} | {statistics.median(mine) / statistics.median(theirs):.2f}x"
                    if theirs[0]
                    else " | "
                )
                print(f"| {what} | {spread(mine)} | {compared} |", flush=True)


if __name__ == "__main__":
    main()
