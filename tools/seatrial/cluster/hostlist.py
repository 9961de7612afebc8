# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Hosts' names, and Slurm's compressed lists: `a1,b[001-003]` for hosts and `2(x3),1` for counts."""

import collections
import itertools
import math
import re
from collections.abc import Iterable

from seatrial.base.errors import UsageError

MAX_HOSTS = 100_000
_LONGEST_NAME = 253

_HOST = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")


def expand_hosts(text: str) -> list[str]:
    if _HOST.sub("", text).replace(",", "").strip():
        raise UsageError(f"host list {text[:80]!r} has unbalanced brackets")
    hosts: list[str] = []
    for pattern in _HOST.findall(text):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        ranges = [_ranges(piece, pattern) for piece in pieces[1::2]]
        digits = sum(max(max(width, len(str(last))) for _, last, width in each) for each in ranges)
        if len("".join(pieces[::2])) + digits > _LONGEST_NAME:
            raise UsageError(
                f"the host name {pattern[:40]!r}... is longer than the limit of {_LONGEST_NAME} characters"
            )
        # Counted before any name is made, so that an absurd range costs no memory.
        count = math.prod(sum(last - first + 1 for first, last, _ in each) for each in ranges)
        if len(hosts) + count > MAX_HOSTS:
            raise UsageError(f"host list {text[:80]!r} names more than the limit of {MAX_HOSTS:,} hosts")
        numbers = [[f"{n:0{width}d}" for first, last, width in each for n in range(first, last + 1)] for each in ranges]
        for choice in itertools.product(*numbers):
            hosts.append("".join(word + digits for word, digits in zip(pieces[::2], [*choice, ""], strict=True)))
    return hosts


def compress_hosts(hosts: Iterable[str]) -> list[str]:
    """Patterns such as `gpu[01-04,07]`, which `expand_hosts` reads."""
    families: dict[tuple[str, int, str], list[int]] = collections.defaultdict(list)
    for host in hosts:
        found = re.fullmatch(r"(.*?)(\d{1,18})(\D*)", host, re.ASCII)
        families[(found[1], len(found[2]), found[3]) if found else (host, 0, "")].append(int(found[2]) if found else 0)
    patterns = []
    for (start, width, end), numbers in families.items():
        runs = ([*run] for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0]))
        spans = ",".join("-".join(dict.fromkeys(f"{n:0{width}}" for _, n in (run[0], run[-1]))) for run in runs)
        patterns.append(start + (f"[{spans}]" if len(numbers) > 1 else spans if width else "") + end)
    return patterns


def _ranges(text: str, pattern: str) -> list[tuple[int, int, int]]:
    ranges = []
    for part in text.split(","):
        found = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part.strip(), re.ASCII)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise UsageError(f"host list {pattern[:80]!r} has the bad range {part[:40]!r}")
        ranges.append((int(found[1]), int(found[2] or found[1]), len(found[1])))
    return ranges


def expand_counts(text: str) -> list[int]:
    counts: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"(\d{1,9})(?:\(x(\d{1,9})\))?", part.strip(), re.ASCII)
        if not found or len(counts) + int(found[2] or 1) > MAX_HOSTS:
            raise UsageError(f"cannot read the per-node counts {text[:80]!r} (the limit is {MAX_HOSTS:,} hosts)")
        counts += [int(found[1])] * int(found[2] or 1)
    return counts


def short_name(host: str) -> str:
    """Schedulers mix short and fully qualified names."""
    return host if host.replace(".", "").isdecimal() else host.partition(".")[0].lower()
