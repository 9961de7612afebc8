# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""pyxis unpacks the image for every step, which takes minutes for a large one. A named container is unpacked once."""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from dataclasses import replace

from seatrial.base.console import some, tell
from seatrial.launch.command import host_line
from seatrial.launch.placement import Placement
from seatrial.launch.process import started
from seatrial.launch.system import System

UNPACK_SECONDS, _REMOVE_SECONDS = 1800, 300
_NAME = "--container-name"
# pyxis puts a prefix before the name, which depends on the site's settings.
_REMOVE = 'for root in $(enroot list); do case $root in *_"$0") enroot remove --force "$root" || exit ;; esac; done'


def name_for(words: Sequence[str], job_id: str | None) -> str | None:
    """None for another runtime, and where the user has named the container, which is then theirs to remove."""
    flags = {word.partition("=")[0] for word in words}
    return f"seatrial-{job_id}-{os.getpid()}" if "--container-image" in flags and _NAME not in flags else None


def named(system: System, name: str) -> System:
    return replace(system, container=[f"{_NAME}={name}", *system.container])


def remove(system: System, placement: Placement, name: str) -> None:
    """No signal cuts this short: a root that is half removed stays on the disk for good."""
    gone = system.scheduler.lost_hosts(placement.hosts)
    hosts = [host for host in placement.hosts if host not in gone]
    line = host_line(replace(system, container=()), replace(placement, hosts=hosts), ["/bin/sh", "-c", _REMOVE, name])
    with started(line, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_REMOVE_SECONDS)
        if process.returncode != 0:
            tell(f"warning: the container {name} may be left on {some(hosts)}. `enroot list` there shows it.")
