# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The container job under the real Slurm, and a stand-in that behaves as pyxis was seen to."""

import json
import sys
from pathlib import Path

import pytest

from tests.cluster.labs import HERE
from tests.support import CASES, ROOT, SEATRIAL, result_of, script, seatrial, stand_ins

JOB = CASES / "ddp/slurm/3.container-train.sbatch"


@pytest.fixture
def pyxis():
    """The environment of a job that is submitted from the folder `work`."""
    folders = {"/opt/seatrial": sys.prefix, "/workspace": CASES / "ddp", sys.prefix: sys.prefix, ROOT: ROOT}
    image = {"env": {"PYTORCH_VERSION": "2"}, "folders": {str(inside): str(path) for inside, path in folders.items()}}
    script("work/pytorch.sqsh", json.dumps(image))
    programs = {name: f'exec {sys.executable} {HERE / "pyxis.py"} {name} "$@"' for name in ("srun", "enroot")}
    return stand_ins(**programs) | {
        "PYXIS_DATA": Path("roots").resolve(),
        "PYXIS_SECONDS": 3,
        "CONTAINER_IMAGE": "pytorch.sqsh",
        "SEATRIAL_VENV": sys.prefix,
        "HOME": Path("work").resolve(),
        "SEATRIAL_CACHE": None,
    }


def test_the_plain_job_saves_on_its_time_limits_signal_in_a_folder_behind_a_link(slurm, pyxis):
    Path("scratch").mkdir()
    Path("project").mkdir()
    Path("project/runs").symlink_to("../scratch")
    Path("work/link").symlink_to(Path("project/runs").absolute())
    flags = ("--dataset=digits", "--total_epochs=99999", "--save_every=99999", "--output_dir", "link/new/out")
    job = slurm.submit(JOB, *flags, cwd="work", env=pyxis).await_output("Epoch 2")
    slurm.lab("run", "scancel", "--batch", "--signal=USR1", job.id)
    job.finish(138)
    assert result_of("scratch/new/out")["verdict"] == "INTERRUPTED" and Path("scratch/new/out/snapshot.pt").exists()


def test_a_job_of_many_steps_unpacks_once_and_leaves_no_root(slurm, pyxis):
    flags = ("--auto-retry", "--dataset=digits", "--total_epochs=2", "--inject=kill:rank=1,step=30")
    result = result_of(slurm.submit(JOB, *flags, cwd="work", env=pyxis).finish().folder)
    assert result["verdict"] == "PASS" and len(result["attempts"]) == 2
    assert [len(path.read_text().split()) for path in Path("roots").glob("*/unpackings")] == [1, 1]
    assert not list(Path("roots").glob("*/pyxis_*"))


def test_inside_an_image_ranks_know_their_neighbours_and_nobody_misses_srun(slurm, pyxis):
    work = Path("work").resolve()
    inside = (f"image={work}/pytorch.sqsh", f"mounts={work}:{work}", f"workdir={work}")

    def allocated(command, *words):
        flags = (f"--container=--container-{word}" for word in inside)
        words = ("salloc", "--quiet", "--nodes=1", "--exclusive", *SEATRIAL, command, *flags, *words)
        return slurm.lab("run", *words, env=pyxis | {"PYXIS_SECONDS": 0}, cwd=work).stdout

    assert allocated("launch", "-n2", "sh", "-c", "echo $LOCAL_WORLD_SIZE").split() == ["2", "2"]
    assert {check["name"]: check["status"] for check in json.loads(allocated("doctor", "--json"))["checks"]}[
        "tools"
    ] == "PASS"


def test_a_benchmark_runs_in_the_image_may_be_requeued_and_records_nothing_of_its_own_job(slurm, pyxis):
    words = ("ddp", "--repeats=1", "--auto-retry", "--", "--total_epochs=2", "--save_every=2")
    file = script("job.sbatch", seatrial("render", "benchmark", "--target=slurm", "--image=x", "--", *words).stdout)
    job = slurm.submit("--no-requeue", file, cwd="work", env=pyxis | {"PYXIS_SECONDS": 0}).finish()
    result = result_of(job.folder)
    assert result["by_name"]["ddp x2"]["status"] == "PASS" and not list(Path("roots").glob("*/pyxis_*"))
    container = result["summary"]["environment"]["container"]
    assert (job.field("Requeue"), "pytorch.sqsh" in container, "--container-name" in container) == ("1", True, False)
