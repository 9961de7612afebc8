# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Which site is this, and what does it put into the environment."""

from fnmatch import fnmatch

from seatrial.cluster.machine import Machine
from seatrial.cluster.schedulers import Scheduler
from seatrial.cluster.variables import Env
from seatrial.spec.hardware import Instance
from seatrial.spec.site import GENERIC, Site, load_sites, named_site

# FI_EFA_USE_DEVICE_RDMA is left to libfabric, which knows: forcing it on aborts on g5.
_EFA_VARIABLES = {"FI_PROVIDER": "efa", "FI_EFA_FORK_SAFE": "1"}


def detect_site(env: Env, machine: Machine, scheduler: Scheduler) -> tuple[Site, str]:
    """The site, and what gave it away."""
    if env.get("SEATRIAL_SITE"):
        return named_site(env["SEATRIAL_SITE"]), "SEATRIAL_SITE"
    for site in load_sites().values():
        if site.scheduler not in (scheduler.name, *machine.schedulers):
            continue
        clues = [name for name, value in site.marker_variables.items() if env.get(name) == value]
        clues += [name for name in site.marker_files if name in machine.marker_files]
        for host in filter(None, (machine.hostname, scheduler.hosts[0], scheduler.server())):
            clues += [f"host name {host}" for pattern in site.host_patterns if fnmatch(host.lower(), pattern)]
        if clues:
            return site, clues[0]
    return GENERIC, "no site matched"


def own_instances(env: Env) -> dict[str, Instance]:
    """The instance types of the site that the user has named."""
    return named_site(env["SEATRIAL_SITE"]).instances if env.get("SEATRIAL_SITE") else {}


def site_variables(site: Site, machine: Machine, env: Env) -> dict[str, str]:
    """What to add to `env`. A value that the user set wins."""
    wanted = (_EFA_VARIABLES if machine.efa_devices else {}) | site.exports()
    return {name: value for name, value in wanted.items() if name not in env}
