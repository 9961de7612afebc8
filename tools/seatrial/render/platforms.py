# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Slurm, PBS and Kubernetes, as far as their launch files differ. Each key of a site takes effect, or is refused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from seatrial.base.console import some, tell
from seatrial.base.errors import UsageError
from seatrial.base.secrets import holds_secret
from seatrial.render import directives
from seatrial.render.directives import Settings
from seatrial.spec.site import Site

_OF_ANY_SCHEDULER = ("launcher", "mpi", "cpu_bind", "setup", "account", "queue", "queues", "directives")
_EVERYWHERE = ("scheduler", "accelerators", "variables", "proxy", "instances")
_FOR_RECOGNITION = ("host_patterns", "marker_variables", "marker_files")
_SET_BY_MANIFESTS = ("PET_", "POD_NAMESPACE", "SEATRIAL_GPUS_PER_NODE", "SEATRIAL_NODE_NAME", "NNODES")
_FLAGS_OF_PODS = ("claim", "efa_per_node", "rdma_resource")


@dataclass(frozen=True)
class Platform:
    name: str
    targets: Sequence[str]
    """The usual one first."""
    site_keys: Sequence[str]
    foreign_flags: Sequence[str]
    declared_by: str
    require_fit: Callable[[Site], None] = lambda _site: None
    without_settings: Callable[[str, Settings], str] = lambda line, _settings: line

    def overridden(self, site: Site, settings: Settings) -> Site:
        lines = (self.without_settings(line, settings).strip() for line in site.directives)
        return msgspec.structs.replace(site, directives=list(filter(None, lines)))


def _require_fit_for_pbs(site: Site) -> None:
    if site.launcher == "srun":
        raise UsageError(f'{site.name} has launcher = "srun", which needs Slurm')
    if foreign := [line for line in site.directives if line.lstrip().startswith("--")]:
        raise UsageError(f"{site.name} has directives that PBS does not know: {some(foreign)}")


def _require_fit_for_pods(site: Site) -> None:
    if secret := [name for name, value in site.exports().items() if holds_secret(name, value)]:
        raise UsageError(f"{site.name}: a manifest would show the secret in {some(secret)}. Keep it in a Secret.")
    if taken := [name for name in site.variables if name.startswith(_SET_BY_MANIFESTS)]:
        raise UsageError(f"{site.name}: the manifests set {some(taken)} themselves")


SLURM = Platform(
    "slurm",
    targets=["slurm"],
    site_keys=[*_OF_ANY_SCHEDULER, "queue_option", "auto_resume", "container"],
    foreign_flags=[*_FLAGS_OF_PODS, "cpus_per_node"],
    declared_by='scheduler = "slurm"',
    without_settings=directives.for_slurm,
)
PBS = Platform(
    "pbs",
    targets=["pbs"],
    site_keys=_OF_ANY_SCHEDULER,
    foreign_flags=[*_FLAGS_OF_PODS, "image", "instance_type"],
    declared_by='scheduler = "pbs"',
    require_fit=_require_fit_for_pbs,
    without_settings=directives.for_pbs,
)
KUBERNETES = Platform(
    "kubernetes",
    targets=["job", "pytorchjob", "trainjob", "hpto"],
    site_keys=["kubernetes"],
    foreign_flags=["account", "queue", "time", "cpus_per_node"],
    declared_by="a [SITE.kubernetes] table",
    require_fit=_require_fit_for_pods,
)
PLATFORMS = (SLURM, PBS, KUBERNETES)


def platforms_of(site: Site) -> list[Platform]:
    """Those that the site says it has, the usual one first. Empty if it leaves that open."""
    return [each for each in PLATFORMS if each.name == site.scheduler or (each is KUBERNETES and site.kubernetes)]


def require_usable(site: Site, platform: Platform, *, is_shipped: bool) -> None:
    stated, declared = site.stated(), platforms_of(site) or [platform]
    names = [each.name for each in declared]
    if platform not in declared:
        raise UsageError(
            f"{site.name} runs {' and '.join(names)}, so use --target {declared[0].targets[0]}, or a site with"
            f" {platform.declared_by}"
        )
    keys = [key for key in stated if key not in (*_EVERYWHERE, *_FOR_RECOGNITION)]
    if unusable := [key for key in keys if not any(key in each.site_keys for each in declared)]:
        raise UsageError(f"{site.name} has {some(unusable)}, which cannot apply to {' or '.join(names)}")
    if elsewhere := [key for key in keys if key not in platform.site_keys]:
        other = next(name for name in names if name != platform.name)
        tell(f"these keys of {site.name} are for its {other} jobs, and not for this one: {some(elsewhere, 20)}")
    if not is_shipped and (clues := [key for key in _FOR_RECOGNITION if key in stated]):
        tell(f"only shipped sites are recognised by {some(clues)}. Yours is named in --site or SEATRIAL_SITE.")
    platform.require_fit(site)
