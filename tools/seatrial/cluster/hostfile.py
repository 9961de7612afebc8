# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Host files as PBS, MPICH, Open MPI and people write them."""

import collections
import re
from pathlib import Path

from seatrial.base.errors import UsageError
from seatrial.base.text import read_settings
from seatrial.cluster.hostlist import MAX_HOSTS, expand_hosts

_MAX_NAMES = 5 * MAX_HOSTS
_LINE = re.compile(
    r"(?P<hosts>[A-Za-z0-9_][\w.\[\],-]*)"
    r"(?:(?:\s*:\s*|\s+slots\s*=\s*)(?P<slots>[1-9]\d{0,5}))?"
    r"(?:\s+max[_-]slots\s*=\s*\d+)?",
    re.IGNORECASE | re.ASCII,
)


def read_hostfile(path: Path) -> dict[str, int | None]:
    """Slots by host, in order. None means that the file names the host once and gives no count."""
    slots: dict[str, int | None] = {}
    spelling: dict[str, str] = {}
    text, named = read_settings(path), 0
    # PBS repeats a line for each slot, so each is read only once.
    for line, repeats in collections.Counter(filter(None, text.split("\n"))).items():
        try:
            hosts, count = _read_line(line)
            named += len(hosts)
            for name in hosts:
                host = spelling.setdefault(name.lower(), name)
                earlier = (slots[host] or 1) if host in slots else 0
                slots[host] = earlier + repeats * (count or 1) if earlier or repeats > 1 else count
            if len(slots) > MAX_HOSTS:
                raise UsageError(f"more than the limit of {MAX_HOSTS:,} hosts")
            if named > _MAX_NAMES:
                raise UsageError(f"its lines name hosts more than the limit of {_MAX_NAMES:,} times")
        except UsageError as error:
            number = text.split("\n").index(line) + 1
            raise UsageError(f"{path}, line {number}: {error}") from None
    if not slots:
        raise UsageError(f"{path} names no host")
    return slots


def _read_line(line: str) -> tuple[list[str], int | None]:
    if not (entry := " ".join(line.partition("#")[0].split())):
        return [], None
    if not (found := _LINE.fullmatch(entry)):
        raise UsageError(f"expected `host`, `host:4` or `host slots=4`, got {entry[:80]!r}")
    return expand_hosts(found["hosts"]), int(found["slots"]) if found["slots"] else None
