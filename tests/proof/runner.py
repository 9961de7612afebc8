# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Runs the steps of the proof, each under a time limit of its own, and keeps what they say."""

import contextlib
import math
import subprocess
import sys
import time
from pathlib import Path

from seatrial.results.result import FAIL, PASS, SKIP, Check, Result, read_result
from tests.support import SEATRIAL, background, free_port, losses_of

SAME_LOSSES = 1e-3  # Kernels on accelerators do not repeat bit for bit.


class StepFailed(Exception):
    pass


class Runner:
    def __init__(self, folder, device, devices, limit):
        self.folder, self.device, self.devices, self._limit = folder, device, devices, limit
        self.result, self._began = Result("gpu-proof"), time.monotonic()
        for name in ("logs", "nccl"):
            (folder / name).mkdir(parents=True)

    def attempt(self, name, step, severity=FAIL):
        """`step` returns its checks. However it fails, the other steps go on."""
        print(f"[{time.monotonic() - self._began:3.0f} s] {name} ...", flush=True)
        try:
            self.result.checks += step(self, name)
        except Exception as error:
            cause = str(error) if isinstance(error, StepFailed) else repr(error)
            self.result.checks.append(Check(name, severity, f"{cause}. See logs/{name}*.log."))

    def run(self, name, *words, env=None, on_each=({},), code=0, seconds=0):
        """Starts one process for each of `on_each`, and returns what the first has printed."""
        logs = [self.folder / f"logs/{name}{f'-{number}' if number else ''}.log" for number in range(len(on_each))]
        common = {"HF_HUB_OFFLINE": 1, "NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{self.folder}/nccl/{name}-%p.log"}
        limit = self._limit + seconds
        with contextlib.ExitStack() as running:
            variables = ({key: str(value) for key, value in (common | (env or {}) | own).items()} for own in on_each)
            started = (background(*words, log=log, env=own) for log, own in zip(logs, variables, strict=True))
            first, *others = map(running.enter_context, started)
            try:
                first.wait(limit)
            except subprocess.TimeoutExpired:
                raise StepFailed(f"it did not finish within {limit:.0f} s") from None
            for other in others:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    other.wait(10)
        output = logs[0].read_text(errors="replace")
        if code is not None and first.returncode != code:
            raise StepFailed(f"exit code {first.returncode}: {' '.join(output[-300:].split())}")
        return output

    def on_two_ranks(self, name, command, *words, **options):
        """On two devices, or as two hosts that share one: NCCL refuses that only within a host, known by its id."""
        if self.devices > 1:
            return self.run(name, *SEATRIAL, command, "-n2", *words, **options)
        meeting = {"PET_NNODES": 2, "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port()}
        sockets = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": 0}
        names = ("NCCL_HOSTID", "SEATRIAL_HOST", "SEATRIAL_NODE_NAME")
        hosts = [{"PET_NODE_RANK": rank} | dict.fromkeys(names, f"half-{rank}") for rank in range(2)]
        env = meeting | sockets | {"SEATRIAL_GPUS_PER_NODE": 1}
        return self.run(name, *SEATRIAL, command, *words, env=env, on_each=hosts, **options)

    def case(self, name, script, *flags, ranks=1, launcher=(), like=None):
        """`like` is the step whose losses it must have."""
        words = (sys.executable, script, *flags, f"--output_dir={self.folder / name}")
        if ranks == 2:
            self.on_two_ranks(name, "launch", *words)
        else:
            self.run(name, *launcher, *words)
        own = self.result_of(name)
        speeds = {key: value for key, value in own.summary.items() if key.endswith("_per_second") or key == "mfu"}
        detail = "{world_size} x {device_name}, with {backend}".format(**own.topology)
        checks = [Check(name, PASS, detail, speeds=speeds, data={"summary": own.summary})]
        checks += [
            Check(f"{name}: {each.name}", each.status, each.detail) for each in own.checks if each.name == "compile"
        ]
        return [*checks, self._same_losses(name, like)] if like else checks

    def result_of(self, name):
        own = read_result(self.folder / name)
        if own.topology.get("device") != self.device:
            raise StepFailed(f"it ran on {own.topology.get('device')}, and so proves nothing of {self.device}")
        self.result.versions |= own.versions
        return own

    def _same_losses(self, name, like):
        if not any(check.name == like and check.status == PASS for check in self.result.checks):
            return Check(f"{name}: losses", SKIP, f"they are compared with those of {like}, which has not passed")
        pairs = list(zip(*(losses_of(Path(self.folder, each)) for each in (name, like)), strict=True))
        is_same = all(math.isclose(*pair, rel_tol=SAME_LOSSES) for pair in pairs)
        return Check.of(
            f"{name}: losses", is_same, f"they end at {pairs[-1][0]:.6f}, and {like}'s at {pairs[-1][1]:.6f}"
        )
