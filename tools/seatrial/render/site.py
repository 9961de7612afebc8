# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What a site means for one kind of launch file. Each of its keys takes effect, or is refused."""

import re
from collections.abc import Mapping

import msgspec

from seatrial.base.console import some, tell
from seatrial.base.errors import UsageError
from seatrial.base.secrets import holds_secret
from seatrial.spec.hardware import Resources
from seatrial.spec.site import Site

_OF_ANY_SCHEDULER = ("launcher", "mpi", "cpu_bind", "setup", "account", "queue", "queues", "directives")
_KEYS_BY_PLATFORM = {
    "slurm": (*_OF_ANY_SCHEDULER, "queue_option", "auto_resume", "container"),
    "pbs": _OF_ANY_SCHEDULER,
    "kubernetes": ("kubernetes",),
}
_EVERYWHERE = ("scheduler", "accelerators", "variables", "proxy", "instances")
_FOR_RECOGNITION = ("host_patterns", "marker_variables", "marker_files")
_SET_BY_MANIFESTS = ("PET_", "POD_NAMESPACE", "SEATRIAL_GPUS_PER_NODE", "SEATRIAL_NODE_NAME", "NNODES")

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
_PBS_OPTIONS = {"account": "A", "partition": "q"}
_PBS_WALLTIME = r"(?:(?<=[\s,])|(?<=-l))walltime=[^\s,]+,?"
_PBS_CHUNK = {"gpus": "ngpus", "cpus": "ncpus"}


def platforms_of(site: Site) -> list[str]:
    """Those that the site says it has, the usual one first. Empty if it leaves that open."""
    return list(dict.fromkeys(filter(None, (site.scheduler, "kubernetes" if site.kubernetes else None))))


def require_usable(site: Site, platform: str, *, is_shipped: bool) -> None:
    stated, platforms = site.stated(), platforms_of(site)
    keys = [key for key in stated if key not in (*_EVERYWHERE, *_FOR_RECOGNITION)]
    if platforms and platform not in platforms:
        way_out = "a [SITE.kubernetes] table" if platform == "kubernetes" else f'scheduler = "{platform}"'
        target = "job" if platforms[0] == "kubernetes" else platforms[0]
        raise UsageError(
            f"{site.name} runs {' and '.join(platforms)}, so use --target {target}, or a site with {way_out}"
        )
    usable = {key for each in platforms or [platform] for key in _KEYS_BY_PLATFORM[each]}
    if unusable := [key for key in keys if key not in usable]:
        raise UsageError(
            f"{site.name} has {some(unusable)}, which cannot apply to {' or '.join(platforms or [platform])}"
        )
    if elsewhere := [key for key in keys if key not in _KEYS_BY_PLATFORM[platform]]:
        other = next(each for each in platforms if each != platform)
        tell(f"these keys of {site.name} are for its {other} jobs, and not for this one: {some(elsewhere, 20)}")
    if not is_shipped and (clues := [key for key in _FOR_RECOGNITION if key in stated]):
        tell(f"only shipped sites are recognised by {some(clues)}. Yours is named in --site or SEATRIAL_SITE.")
    if platform == "kubernetes":
        _require_fit_for_pods(site)
    elif platform == "pbs":
        _require_fit_for_pbs(site)


def _require_fit_for_pods(site: Site) -> None:
    if secret := [name for name, value in site.exports().items() if holds_secret(name, value)]:
        raise UsageError(f"{site.name}: a manifest would show the secret in {some(secret)}. Keep it in a Secret.")
    if taken := [name for name in site.variables if name.startswith(_SET_BY_MANIFESTS)]:
        raise UsageError(f"{site.name}: the manifests set {some(taken)} themselves")


def require_own_resources(resources: Resources) -> None:
    if taken := [name for name in resources if name in ("nvidia.com/gpu", "vpc.amazonaws.com/efa")]:
        raise UsageError(f"{taken[0]} is set by --gpus-per-node and --efa-per-node, or by the instance type")


def _require_fit_for_pbs(site: Site) -> None:
    if site.launcher == "srun":
        raise UsageError(f'{site.name} has launcher = "srun", which needs Slurm')
    if foreign := [line for line in site.directives if line.lstrip().startswith("--")]:
        raise UsageError(f"{site.name} has directives that PBS does not know: {some(foreign)}")


def without_directives(site: Site, platform: str, settings: Mapping[str, object]) -> Site:
    """Without what states one of `settings` otherwise. A scheduler takes the last that it reads, and they come last."""
    lines = site.directives
    for setting in settings:
        for pattern in _patterns(platform, setting):
            lines = [re.sub(pattern, "", line) for line in lines]
    if platform == "pbs":
        lines = [re.sub(r",(?=\s|$)|(?<!\S)-l\s*(?=-|$)", "", line) for line in lines]  # What is left of a list.
        lines = [re.sub(r"(?<=select=)[^\s,]+", lambda found: _select(found[0], settings), line) for line in lines]
    return msgspec.structs.replace(site, directives=[line.strip() for line in lines if line.strip()])


def _patterns(platform: str, setting: str) -> list[str]:
    if platform == "slurm" and setting in _SLURM_OPTIONS:
        long, short = _SLURM_OPTIONS[setting]
        option = rf"(?<!\S)(?:--{long}(?:=|\s+)|-{short}\s*){_VALUE}"
        return [option, _SLURM_GRES] if setting == "gpus" else [option]
    if platform == "pbs" and setting in _PBS_OPTIONS:
        return [rf"(?<!\S)-{_PBS_OPTIONS[setting]}\s*{_VALUE}"]
    return [_PBS_WALLTIME] if platform == "pbs" and setting == "time" else []


def _select(stated: str, settings: Mapping[str, object]) -> str:
    """The site's own says what a chunk needs there, so it stays, with the counts that were asked for."""
    count, *resources = stated.split(":") if stated[0].isdecimal() else ("1", *stated.split(":"))
    asked = {name: settings[setting] for setting, name in _PBS_CHUNK.items() if setting in settings}
    kept = [each for each in resources if each.partition("=")[0] not in asked]
    return ":".join([str(settings.get("nodes", count)), *kept, *(f"{name}={each}" for name, each in asked.items())])
