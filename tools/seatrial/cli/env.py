# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Show what was detected and from where, or print the site's set-up for `eval`."""

import json
import os
import shlex
import sys
from dataclasses import asdict
from pathlib import Path

from seatrial.base.console import say
from seatrial.base.errors import UsageError
from seatrial.base.flags import Parser
from seatrial.base.secrets import redact_all
from seatrial.cluster.machine import read_machine
from seatrial.cluster.ranks import detect_ranks, master_address, master_port
from seatrial.cluster.sites import detect_site, site_variables
from seatrial.launch.system import System, system_of


def main(words: list[str]) -> int:
    parser = Parser("seatrial env", description=__doc__)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true")
    form.add_argument("--shell", action="store_true", help='for: eval "$(seatrial env --shell)"')
    parser.add_argument("--container", action="store_true", help="with --shell: the set-up of a container job")
    args = parser.parse(words)
    if args.container and not args.shell:
        raise UsageError("--container chooses what --shell prints, so it needs that option too")
    system = system_of(dict(os.environ), read_machine())
    if args.container:
        from seatrial.render.engine import render  # Every other job starts with this command, and needs no jinja.

        say(render("site.sh", site=system.site))
        return 0
    if args.shell:
        say("\n".join(_shell_lines(system)))
        return 0
    as_launched = system.scheduler.for_launcher(nodes=1)
    system = system_of(as_launched.env, system.machine, as_launched)
    env, scheduler, ranks = system.env, system.scheduler, detect_ranks(system.env)
    sources = {
        "hosts": scheduler.source,
        "site": detect_site(env, system.machine, scheduler)[1],
        "rank": ranks.source,
    }
    facts = {
        "scheduler": scheduler.name,
        "job_id": scheduler.job_id,
        "site": system.site.name,
        "hosts": scheduler.hosts,
        "rank": ranks.rank,
        "world_size": ranks.size,
        "local_rank": ranks.local_rank,
        "local_world_size": ranks.local_size,
        "master_addr": master_address(env, ranks) if ranks.size > 1 else env.get("MASTER_ADDR", scheduler.hosts[0]),
        "master_port": master_port(env),
        "stated_accelerators": system.accelerators,
    }
    machine = {key: value for key, value in asdict(system.machine).items() if not isinstance(value, frozenset)}
    found = redact_all(facts | machine)
    if args.json:
        say(json.dumps(found | {"sources": sources}, indent=1))
        return 0
    for name, value in found.items():
        text = ",".join(value) if isinstance(value, list) else "-" if value is None else value
        say(f"{name:20} {text}" + (f"  (from: {sources[name]})" if name in sources else ""))
    return 0


def _shell_lines(system: System) -> list[str]:
    lines = [f"# site: {shlex.quote(' '.join(system.site.name.split()))}", *system.site.setup_lines()]
    activate = Path(sys.prefix) / "bin/activate"
    if sys.prefix != sys.base_prefix and activate.exists():
        lines.append(f". {shlex.quote(str(activate))}")
    variables = site_variables(system.site, system.machine, system.env)
    return lines + [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
