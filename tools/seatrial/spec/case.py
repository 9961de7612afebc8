# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Test cases: a script and a `case.toml` in one folder."""

from pathlib import Path

from seatrial.base.errors import UsageError, unknown
from seatrial.spec.records import Positive, Record, find, load

_PACKAGE = Path(__file__).resolve().parents[1]
CASES_IN_CHECKOUT = Path("3.test_cases/pytorch")


class Benchmark(Record, frozen=True):
    name: str
    arguments: list[str] = []
    rank_multiple: Positive = 1
    """The number of ranks must be a multiple of this."""
    experts: bool | None = None
    """Whether it is only for presets that have experts, or only for those that have none."""


class Case(Record, frozen=True):
    name: str
    summary: str
    script: str
    image_dir: str
    """Where the script sits in the image."""
    variants: tuple[str, ...] = ("cpu", "cuda")
    job_arguments: list[str] = []
    """What every launch file passes to the script."""
    bakes_data: bool = False
    """Whether a build argument can bake the case's data into its image."""
    models: list[str] = []
    """What `--model` takes, if not the presets."""
    model_jobs: bool = False
    """Whether each published model preset gets launch files."""
    order: Positive = 100
    benchmarks: list[Benchmark] = []


def checkout_root() -> Path | None:
    root = _PACKAGE.parents[1]
    return root if (root / CASES_IN_CHECKOUT).is_dir() and _PACKAGE.parent.name == "tools" else None


def require_checkout(purpose: str) -> Path:
    """The checkout that holds the working folder, or else this package."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / CASES_IN_CHECKOUT).is_dir() and (folder / "tools/seatrial").is_dir():
            return folder
    if root := checkout_root():
        return root
    raise UsageError(f"{purpose} needs a checkout of seatrial. Run it from a clone.")


def cases_dir() -> Path:
    """Where the cases and presets are: in the checkout, or in the installed package."""
    root = checkout_root()
    return root / CASES_IN_CHECKOUT if root else _PACKAGE / "cases"


def cases(folder: Path | None = None) -> list[tuple[Case, Path]]:
    """Every case, with its folder."""
    found = [(load(path, Case), path.parent) for path in (folder or cases_dir()).glob("*/case.toml")]
    return sorted(found, key=lambda pair: (pair[0].order, pair[0].name))


def find_case(name: str, folder: Path | None = None) -> tuple[Case, Path]:
    by_name = {case.name: (case, home) for case, home in cases(folder)}
    if found := find(name, by_name):
        return found
    raise unknown("case", name, by_name)
