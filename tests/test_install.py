# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The wheel holds all that the commands need, and asks for nothing that would replace a site's torch."""

import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from seatrial.spec.case import cases
from tests.support import NOWHERE, ROOT, result_of, run


def try_the_commands(bin_dir, *, cases=("ddp", "fsdp")):
    seatrial = Path(bin_dir) / "seatrial"
    flags = {"ddp": ["--dataset", "digits", "--total_epochs", 2], "fsdp": ["--max_steps", 2]}
    for case in cases:
        assert (
            str(ROOT)
            not in run(seatrial, "run", case, "-n", 2, "--device", "cpu", *flags[case], "--output_dir", case).stderr
        )
        assert result_of(case)["verdict"] == "PASS"
    assert "#SBATCH --nodes=2" in run(seatrial, "render", "ddp", "--target", "slurm").stdout
    assert "needs a checkout" in run(seatrial, "render", code=2).stderr
    assert "loss" in run(seatrial, "report", cases[0]).stdout


def install_the_wheel(venv):
    """Returns its bin folder. The libraries are borrowed, to save gigabytes. The release test installs them too."""
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", venv, ROOT)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "-q", "--no-deps", *venv.glob("*.whl"))
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return venv / "bin"


@pytest.mark.cluster
def test_the_wheel_works_outside_the_checkout():
    bin_dir = install_the_wheel(Path("venv").resolve())
    (wheel,) = Path("venv").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert "seatrial/cases/FSDP/models/llama3_1_70b.toml" in names and not any("/pt/" in name for name in names)
    assert {"seatrial/data/digits/digits.csv.xz", "seatrial/data/digits/README.md"} <= set(names)
    assert {f"seatrial/cases/{case.home.name}/{case.script}" for case in cases()} <= set(names)
    assert "scikit" not in metadata
    assert "Requires-Dist: torch\n" in metadata and "Requires-Dist: torchvision" not in metadata
    try_the_commands(bin_dir)


@pytest.mark.release
@pytest.mark.timeout(1800)
def test_make_demo_sets_itself_up_in_a_fresh_clone():
    """PYTHON names the interpreter, such as the oldest that we support."""
    run("git", "clone", ROOT, "my clone")
    output = run("make", "demo", cwd="my clone", env={"TORCH_INDEX_URL": NOWHERE}, timeout=1500).stdout
    assert output.count("Verdict: PASS") == 3


@pytest.mark.release
@pytest.mark.timeout(1800)
def test_a_clean_install_from_git_keeps_the_sites_torch_and_names_missing_extras():
    run(sys.executable, "-m", "venv", "venv")
    python, seatrial = Path("venv/bin/python").absolute(), Path("venv/bin/seatrial").absolute()
    run(python, "-m", "pip", "install", "torch==2.10.0", timeout=1200)
    run(python, "-m", "pip", "install", f"git+file://{ROOT}", timeout=1200)
    assert run(python, "-c", "import torch; print(torch.__version__)").stdout.startswith("2.10.0")
    try_the_commands(python.parent)
    assert "Verdict: PASS" in run(seatrial, "test", "-n", 2).stdout
    assert 'pip install ".[mlflow]"' in run(seatrial, "run", "ddp", "--use_mlflow", code=2).stderr
    assert 'pip install ".[hub]"' in run(seatrial, "prepare", "fsdp", "--model", "llama2_7b", code=2).stderr
