# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A case's `requirements.txt`: whether this environment meets it, and installing it."""

import importlib.metadata
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from seatrial.base.console import some, tell
from seatrial.base.errors import Failure, UsageError
from seatrial.base.secrets import redact
from seatrial.base.text import read_settings
from seatrial.spec.case import Case

REQUIREMENTS = "requirements.txt"
# pip would replace them to meet a requirement, and a site's torch cannot be put back.
_KEPT = ("torch", "seatrial")


def requirements_file(case: Case) -> Path | None:
    path = case.home / REQUIREMENTS
    return path if path.exists() and not case.is_lone_script else None


def installed_versions(case: Case) -> dict[str, str]:
    """Of the packages that the case names."""
    return {each.name: _version_of(each.name) or "none" for each in _named(case)[0]}


def what_is_lacking(case: Case) -> str | None:
    """With the way out."""
    named, others = _named(case)
    if others:
        tell(f"{case.name}: these requirements name no package, so they are not checked: {redact(some(others))}")
    lacking = []
    for each in named:
        version = _version_of(each.name)
        if version is None or not each.specifier.contains(version, prereleases=True):
            lacking.append(f"{each.name}{each.specifier} (there is {version or 'none'})")
    if not lacking:
        return None
    command = shlex.join([str(Path(sys.prefix, "bin/seatrial")), "install", case.reference])
    return f"{case.name} requires {some(lacking)}. Run: {command}"


def require_installed(case: Case) -> None:
    if lacking := what_is_lacking(case):
        raise UsageError(lacking)


def install(path: Path) -> None:
    kept = [f"{name}=={version}" for name in _KEPT if (version := _version_of(name))]
    with tempfile.NamedTemporaryFile("w", prefix="seatrial-", suffix=".txt") as constraints:
        print(*kept, sep="\n", file=constraints, flush=True)
        pip = [sys.executable, "-m", "pip", "install", "--requirement", path.name, "--constraint", constraints.name]
        if subprocess.call(pip, cwd=path.parent):  # A requirement may be a path from there.
            raise Failure(f"pip could not install {path} beside {some(kept)}, which stay. Its output is above.")


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _named(case: Case) -> tuple[list[Requirement], list[str]]:
    """The requirements that apply here, and those that are bare paths or URLs."""
    path, named, others = requirements_file(case), [], []
    for line in _lines(path, set()) if path else ():
        try:
            named.append(Requirement(re.split(r"\s+--", line)[0]))  # Without options, such as --hash.
        except InvalidRequirement:
            if not line.startswith("-") or line.startswith(("-e", "--editable", "-r", "--requirement")):
                others.append(line)
    return [each for each in named if each.marker is None or each.marker.evaluate()], others


def _lines(path: Path, seen: set[Path]) -> Iterator[str]:
    """With those of the local files that it includes."""
    seen.add(path.resolve())
    for line in re.sub(r"(?m)(^|\s)#.*", "", read_settings(path)).replace("\\\n", " ").splitlines():
        included = re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", line.strip())
        if included and "://" not in line:
            if (other := path.parent / included[1]).resolve() not in seen:
                yield from _lines(other, seen)
        elif line.strip():
            yield line.strip()
