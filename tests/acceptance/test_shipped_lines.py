# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The acceptance's command lines that we ship or document, as hosts with 8 GPUs would plan them."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from seatrial.cli import main
from seatrial.launch import system
from tests.support import ROOT, run, script, stand_ins

HOOKS = ROOT / "4.validation_and_observability/1.cluster-acceptance/hooks"


def allocate(monkeypatch, nodes):
    variables = {"JOB_ID": 7, "JOB_NODELIST": f"gpu[1-{nodes}]", "GPUS_ON_NODE": 8}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("PATH", stand_ins(scontrol="", sinfo="", squeue="")["PATH"])


def test_no_shipped_budget_is_refused(monkeypatch, capsys):
    epilog = re.search(r"check=\((.*)\)", (HOOKS / "epilog.sh").read_text())[1]
    nodes, documented = re.search(
        r"--nodes=(\d+) .*(--preflight .*)", (ROOT / "docs/acceptance.md").read_text()
    ).groups()
    for count, line in (
        (1, f"{epilog} --dry-run"),
        (nodes, f"launch {documented} --dry-run true"),
        *((count, "launch --preflight --dry-run true") for count in (2, 64, 4096)),
        *((count, "accept --dry-run") for count in (1, 64, 512)),
    ):
        allocate(monkeypatch, count)
        assert main(shlex.split(line)) == 0, capsys.readouterr().err
    assert main(["accept", "--local", "--budget=2m", "--dry-run"]) == 2
    assert "too short for 1 hosts of 8 ranks" in capsys.readouterr().err


def test_ranks_that_are_stated_on_a_gpu_host_get_the_plan_for_gpus(monkeypatch, capsys):
    def least(*flags):
        assert main(["accept", "-n1", "--budget=1s", "--dry-run", *flags]) == 2
        return capsys.readouterr().err

    monkeypatch.setattr(system, "has_device_files", lambda: False)
    on_cpus = least()
    monkeypatch.setattr(system, "has_device_files", lambda: True)
    assert least("--device=cpu") == on_cpus != least()


@pytest.mark.parametrize("hook", ["prolog", "epilog", "health-check"])
def test_a_hook_drains_for_a_failure_and_for_nothing_else(hook):
    """scontrol and logger are stand-ins. The cluster tests run the hooks under Slurm."""
    path = stand_ins(scontrol='echo "$@" >drained', logger='echo "$@" >logged')["PATH"]
    text = re.sub(r"PATH=\S+", f"PATH={shlex.quote(path)}", (HOOKS / f"{hook}.sh").read_text())
    installed = script("hook", text.replace("/opt/seatrial", "venv").replace("/etc/seatrial/", ""))
    script("venv/bin/seatrial", f'#!/bin/sh\nexec {sys.executable} -m seatrial "$@" --mistyped\n')
    run(installed, env={"SLURMD_NODENAME": "gpu1"})
    assert "unknown flag --mistyped" in Path("logged").read_text() and not Path("drained").exists()
    for no_verdict in ("echo 'seatrial: INCOMPLETE, budget'; exit 1", "echo ImportError; exit 1", "kill -9 $$", None):
        Path("logged").unlink()
        program = script("venv/bin/seatrial", f"#!/bin/sh\n{no_verdict}\n")
        if no_verdict is None:  # As when its mount is lost.
            program.unlink()
        run(installed, env={"SLURMD_NODENAME": "gpu1"})
        assert Path("logged").exists() and not Path("drained").exists()
    script("venv/bin/seatrial", "#!/bin/sh\necho \"$@\" >arguments; echo 'seatrial: FAIL'; exit 1\n")
    Path("waivers.toml").touch()
    run(installed, env={"SLURMD_NODENAME": "gpu1"}, code=int(hook == "prolog"))
    assert Path("drained").read_text() == "update NodeName=gpu1 State=DRAIN Reason=seatrial: FAIL\n"
    assert Path("arguments").read_text().endswith(" --expect waivers.toml\n")
