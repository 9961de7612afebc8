# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A site's directives, without what a flag states otherwise. They come last, and the last one counts."""

import re
from collections.abc import Mapping

Settings = Mapping[str, object]

_VALUE = r"""(?:"[^"]*"|'[^']*'|\S+)"""
_SLURM_OPTIONS = {
    "account": ("account", "A"),
    "partition": ("partition", "p"),
    "qos": ("qos", "q"),
    "time": ("time", "t"),
    "nodes": ("nodes", "N"),
    "gpus": ("gpus-per-node", "G"),
}
_SLURM_GRES = r"(?<!\S)--gres[=\s]+gpu(?::[^\s,]+)?(?!\S)"
_PBS_PATTERNS = {
    "account": rf"(?<!\S)-A\s*{_VALUE}",
    "partition": rf"(?<!\S)-q\s*{_VALUE}",
    "time": r"(?:(?<=[\s,])|(?<=-l))walltime=[^\s,]+,?",
}
_PBS_CHUNK = {"gpus": "ngpus", "cpus": "ncpus"}


def for_slurm(line: str, settings: Settings) -> str:
    for long, short in (_SLURM_OPTIONS[name] for name in settings if name in _SLURM_OPTIONS):
        line = re.sub(rf"(?<!\S)(?:--{long}(?:=|\s+)|-{short}\s*){_VALUE}", "", line)
    return re.sub(_SLURM_GRES, "", line) if "gpus" in settings else line


def for_pbs(line: str, settings: Settings) -> str:
    for pattern in (_PBS_PATTERNS[name] for name in settings if name in _PBS_PATTERNS):
        line = re.sub(pattern, "", line)
    line = re.sub(r",(?=\s|$)|(?<!\S)-l\s*(?=-|$)", "", line)  # What is left of a list of resources.
    return re.sub(r"(?<=select=)[^\s,]+", lambda found: _select(found[0], settings), line)


def _select(stated: str, settings: Settings) -> str:
    """The site's own says what a chunk needs there, so it stays, with the counts that were asked for."""
    count, *resources = stated.split(":") if stated[0].isdecimal() else ("1", *stated.split(":"))
    asked = {name: settings[setting] for setting, name in _PBS_CHUNK.items() if setting in settings}
    kept = [each for each in resources if each.partition("=")[0] not in asked]
    return ":".join([str(settings.get("nodes", count)), *kept, *(f"{name}={each}" for name, each in asked.items())])
