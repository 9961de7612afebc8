# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`make gpu-proof`: every path that needs an accelerator, on one of them, offline and within ten minutes."""

import argparse
import importlib.util
import json
import math
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from seatrial.results.folder import new_run_id, unused_folder
from seatrial.results.result import FAIL, PASS, SKIP, WARN, Check, Result, read_result
from tests.support import DDP, FSDP, PIPELINE, SEATRIAL, free_port, losses_of, run

SECONDS, LONGEST_STEP = 570, 180
OFFLINE = ("--dataset=builtin", "--tokenizer=bytes")
SMALL = ("--max_steps=8", "--max_context_width=32", "--bf16=0")
SAME_LOSSES = 1e-3  # Kernels on accelerators do not repeat bit for bit.


class Proof:
    def __init__(self, folder):
        self.folder, self.result, self._end = folder, Result("gpu-proof"), time.monotonic() + SECONDS

    def step(self, name, *words, env=None, severity=FAIL):
        """The command's output, if it succeeds. A failure's check has the end of it."""
        print(f"[{SECONDS - self._end + time.monotonic():3.0f} s] {name} ...", flush=True)
        limit = max(0, min(LONGEST_STEP, self._end - time.monotonic()))
        try:
            done = run(*words, env={"HF_HUB_OFFLINE": 1} | (env or {}), code=None, timeout=limit)
        except subprocess.TimeoutExpired:
            self.result.checks.append(Check(name, FAIL, f"it did not finish within {limit:.0f} s"))
            return None
        if done.returncode:
            output = {"stdout": done.stdout[-4000:], "stderr": done.stderr[-4000:]}
            self.result.checks.append(Check(name, severity, f"exit code {done.returncode}", data=output))
        return None if done.returncode else done.stdout

    def case(self, name, script, *flags, launcher=(sys.executable,), like=None):
        """Its folder, if it passes. `like` is the folder of a run whose losses it must have."""
        home = self.folder / name.replace(" ", "-")
        if self.step(name, *launcher, script, *flags, f"--output_dir={home}") is None:
            return None
        own = read_result(home)
        self.result.versions, self.result.topology = own.versions, own.topology
        speeds = {key: value for key, value in own.summary.items() if key.endswith("_per_second") or key == "mfu"}
        status, detail = PASS, "on {device_name} and {backend}".format(**own.topology)
        if like:
            pairs = zip(losses_of(home), losses_of(like), strict=True)
            is_same = all(math.isclose(*pair, rel_tol=SAME_LOSSES) for pair in pairs)
            status, detail = (
                (PASS, f"{detail}, with the plain run's losses") if is_same else (FAIL, "its losses differ")
            )
        if own.topology["device"] == "cpu":
            status, detail = FAIL, "torch found no accelerator, so this proves nothing"
        self.result.checks.append(Check(name, status, detail, speeds=speeds, data={"summary": own.summary}))
        return home if status == PASS else None

    def accept(self, budget):
        home = self.folder / "accept"
        self.step("accept", *SEATRIAL, "accept", "--local", "-n1", f"--budget={budget}", f"--output_dir={home}")
        if (home / "result.json").exists():
            own = read_result(home)
            self.result.checks += [replace(check, name=f"accept: {check.name}") for check in own.checks]
            self.result.summary["inventory"] = own.summary.get("inventory")

    def beside_the_stock_recipe(self, *flags):
        ours = self.case("speed", FSDP, *flags, *OFFLINE, "--max_steps=5", "--checkpoint_freq=0")
        if not ours or not importlib.util.find_spec("transformers"):
            why = "it needs transformers" if ours else "ours did not run"
            self.result.checks.append(Check("stock recipe", SKIP, why))
            return
        alone = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        script = Path(__file__).with_name("stock_fsdp.py")
        # It needs more memory than ours, and its failure is no fault of seatrial's.
        if output := self.step("stock recipe", sys.executable, script, ours, env=alone, severity=WARN):
            stock, summary = json.loads(output.splitlines()[-1]), read_result(ours).summary
            figures = (f"{name} {summary[name]:,.0f} against its {value:,.0f}" for name, value in stock.items())
            self.result.checks.append(Check("stock recipe", PASS, "; ".join(figures), data=stock))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama3_2_1b", help="for the speed; the default needs about 30 GiB")
    parser.add_argument("--budget", default="150", help="of the acceptance")
    parser.add_argument("--no_compile", action="store_true", help="where torch.compile has no compiler for the device")
    parser.add_argument("--output_dir", type=Path, default=unused_folder("gpu-proof", new_run_id(None)))
    args = parser.parse_args()
    if args.output_dir.exists():
        parser.error(f"{args.output_dir} exists, and its runs would be resumed. Name another folder.")
    os.environ.setdefault("SEATRIAL_CACHE", str(args.output_dir / "cache"))
    proof = Proof(args.output_dir)
    if plain := proof.case("fsdp", FSDP, *SMALL):
        proof.case("ddp", DDP, "--dataset=digits", "--total_epochs=2", f"--checkpoint_path={proof.folder}/snapshot.pt")
        proof.case("pipeline", PIPELINE, "--max_steps=2", "--max_context_width=32")
        proof.case("offload", FSDP, *SMALL, "--cpu_offload=1", "--offload_activations=1", like=plain)
        proof.case("experts", FSDP, *SMALL, "--model=moe_debug", "--activation_checkpointing=selective")
        retrying = (*SEATRIAL, "launch", "-n1", "--auto-retry=1", sys.executable)
        killed = ("--checkpoint_freq=2", "--inject=kill:rank=0,step=6")
        proof.case("resume", FSDP, *SMALL, *killed, launcher=retrying, like=plain)
        proof.accept(args.budget)
        proof.beside_the_stock_recipe(f"--model={args.model}")
        if args.no_compile:
            proof.result.checks.append(Check("compile", SKIP, "--no_compile leaves it out"))
        else:
            proof.case("compile", FSDP, *SMALL, "--compile", like=plain)
    proof.result.write(proof.folder)
    proof.result.show(proof.folder)
    sys.exit(proof.result.exit_code)


if __name__ == "__main__":
    main()
