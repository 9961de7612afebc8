# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Building a case's image. Through the docker CLI, since the SDK cannot drive BuildKit."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from seatrial.base.console import tell
from seatrial.base.errors import Failure
from seatrial.base.secrets import command_text


def image_tag(case: str, variant: str) -> str:
    return f"seatrial-{case}:{variant}"


def build_image(root: Path, dockerfile: Path, tag: str, variant: str, build_arguments: Sequence[str]) -> None:
    client = _ask("version", "--format", "{{.Client.Version}}")
    if client.returncode:
        cause = client.stderr.strip().rpartition("\n")[2]
        raise Failure(f"no Docker engine answers: {cause} Start one, or point DOCKER_HOST at one.")
    words = ["docker", "build", "--file", str(dockerfile), "--tag", tag, "--target", variant]
    inherited = [f"{name}={os.environ[name]}" for name in ("BASE_IMAGE", "TORCH_INDEX_URL") if os.environ.get(name)]
    words += [f"--build-arg={argument}" for argument in (f"VARIANT={variant}", *inherited, *build_arguments)]
    if _ask("network", "inspect", "bridge").returncode and _ask("network", "inspect", "podman").returncode:
        tell("the engine has no bridge network, so the build uses the host's")
        words.append("--network=host")
    major = client.stdout.partition(".")[0]
    buildkit = (major.isdecimal() and int(major) < 23) or _ask("buildx", "version").returncode == 0
    if not buildkit:
        tell("docker has no buildx, so the classic builder runs, and also builds the variants before this one")
    tell(command_text([*words, str(root)]))
    # Progress goes to stderr, so that stdout holds just the tags.
    if subprocess.call([*words, str(root)], env=os.environ | {"DOCKER_BUILDKIT": str(int(buildkit))}, stdout=2):
        raise Failure(
            f"the build of {tag} failed: its output is above. BASE_IMAGE overrides a base that is out of reach."
        )


def _ask(*words: str) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(["docker", *words], capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"no Docker engine answers: {error}. Install Docker, and start it.") from None
