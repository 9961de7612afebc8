# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`make gpu-proof`, rehearsed on the simulated device. It has no compiler, so that step fails, and costs no other."""

import json
import sys
import tarfile
from pathlib import Path

import pytest

from tests.proof import nvml
from tests.proof.archive import pack
from tests.proof.replay import replay
from tests.simulated import with_devices, with_nvml
from tests.support import ROOT, result_of, run, script

SOME = ("--only=fsdp,nvml,compile,tp,hang,bit-flip,accept,speed", "--checks=training", "--budget=160")


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("devices", "flags"),
    [
        pytest.param(1, SOME, marks=pytest.mark.cluster),
        pytest.param(1, (), marks=pytest.mark.release),
        pytest.param(2, ("--without=accept",), marks=pytest.mark.release),
    ],
)
def test_the_proof_leaves_an_archive_that_replays(devices, flags):
    words = (sys.executable, "-m", "tests.proof", "--model=debug", *flags, f"--output_dir={Path('out').resolve()}")
    env = with_devices(devices, SIM_MEMORY=64 << 20) | with_nvml([{}] * devices) | {"NCCL_API_KEY": "sesame123"}
    run(*words, env=env, cwd=ROOT, code=1, timeout=1450)
    statuses = {name: check["status"] for name, check in result_of("out")["by_name"].items()}
    assert [name for name in statuses if statuses[name] == "FAIL"] == ["compile"]
    assert {statuses[name] for name in ("tp: losses", "hang", "bit-flip", "nvml", "speed")} == {"PASS"}
    with tarfile.open("out/gpu-proof.tar.gz") as archive:
        files = {entry.name: archive.extractfile(entry).read() for entry in archive}
    assert b"aten::" in files["speed/profile/rank0-steps11-12.kernels.csv"]
    assert not any(b"sesame123" in content for content in files.values()) and "logs/compile.log" in files
    replayed = replay("out/gpu-proof.tar.gz")
    assert replayed.verdict == "PASS" and {"bit-flip", "nvml", "nccl"} <= {check.name for check in replayed.checks}


def test_nvmls_recorded_answers_are_what_a_replay_reads_and_nccls_logs_lose_their_secrets():
    gpus = [{"RemappedRows": [0, 0, 1, 0], "processes": [7]}, {"fabric_version": 1, "Temperature": None}]
    run(sys.executable, "-m", "tests.proof.nvml", Path("nvml.json").resolve(), env=with_nvml(gpus, "gpus"), cwd=ROOT)
    recorded = json.loads(Path("nvml.json").read_text())
    assert nvml.replay(recorded) == recorded["health"] and len(recorded["health"]["gpus"]) == 2
    next(call for call in recorded["calls"] if "DriverVersion" in call[0])[2] = [b"600.1".hex()]
    assert nvml.replay(recorded)["driver"] == "600.1"

    script("nvml.json", json.dumps(recorded))
    script("nccl/a.log", "NCCL INFO NCCL_PROFILER_API_KEY set by environment to from-a-file\nUsing network Socket")
    archive = pack(Path.cwd())
    assert {check.name: check.status for check in replay(archive).checks} == {"nvml": "FAIL", "nccl": "PASS"}
    with tarfile.open(archive) as packed:
        assert b"from-a-file" not in packed.extractfile("nccl/a.log").read()
