# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What `--retest` takes from the first run, and which hosts it measures again."""

from dataclasses import dataclass, replace
from pathlib import Path

from seatrial.acceptance import measurements
from seatrial.acceptance.judging.amendment import hosts_to_retest
from seatrial.acceptance.measurements import Header
from seatrial.acceptance.replay import opened
from seatrial.base.console import some, tell
from seatrial.base.errors import UsageError
from seatrial.cluster.hostlist import short_name
from seatrial.launch.placement import Placement
from seatrial.results.result import Result, read_result, read_versioned
from seatrial.results.seal import OF_RESULT, changes_since_sealed, sha256_of_lines
from seatrial.spec.contract import Contract

_FEWEST_PARTNERS = 2
"""With one, a slow path has two ends and no third host to tell them apart."""


@dataclass(frozen=True)
class FirstRun:
    folder: Path
    header: Header
    result: Result

    @classmethod
    def read(cls, folder: Path) -> "FirstRun":
        if not ((path := measurements.file_in(folder)) and (folder / "result.json").exists()):
            raise UsageError(
                f"--retest needs the folder of an acceptance, with its result.json and {measurements.FILE}"
            )
        (header, _), result = opened(path), read_result(folder)
        if header.plan.command != "accept":
            raise UsageError(f"{folder} is of `seatrial {header.plan.command}`, and --retest amends an acceptance")
        if OF_RESULT in result.summary and (
            changes := changes_since_sealed(read_versioned(folder / "result.json"), sha256_of_lines(path))
        ):
            raise UsageError(f"{folder} cannot be amended: {'; '.join(changes)}")
        if not hosts_to_retest(result):
            raise UsageError(f"{folder} names no host to retest. To check the whole cluster again, leave --retest out.")
        result.is_redacted = True
        return cls(folder, header, result)

    def contract(self, given: Contract | None) -> Contract:
        """A command is never taken from a run's files, since they get passed around."""
        first = self.header.expectations.contract
        if given is None and first.site_checks:
            raise UsageError(f"{self.folder} ran checks of the site's own. Pass the same --expect, to run them again.")
        if given and (given.stated(), given.redacted().site_checks) != (first.stated(), first.redacted().site_checks):
            raise UsageError(f"--expect differs from that of {self.folder} in more than its waivers")
        return given or first

    def place(self, placement: Placement) -> Placement:
        """On the failed hosts that the job has, and on as many good ones. A platform has placed its nodes itself."""
        if placement.rendezvous:
            return placement
        everyone, wanted = self.result.topology["hosts"], hosts_to_retest(self.result)
        here = {short_name(host): host for host in placement.hosts}
        failed = [host for host in wanted if short_name(host) in here]
        sound = [host for host in everyone if host not in wanted]
        places = {host: place for place, host in enumerate(everyone)}
        # Neighbours in the list are likeliest to share a switch.
        sound.sort(key=lambda host: min(abs(places[host] - places[each]) for each in failed or wanted))
        partners = [host for host in sound if short_name(host) in here][: max(_FEWEST_PARTNERS, len(failed))]
        if not failed or len(partners) < min(_FEWEST_PARTNERS, len(sound)):
            needed = ",".join([*wanted, *sound[: max(_FEWEST_PARTNERS, len(wanted))]])
            raise UsageError(
                f"a retest needs the failed hosts and good ones to compare them with, but the job has {some(here)}."
                f" Run it on these: --nodelist={needed}"
            )
        if absent := [host for host in wanted if host not in failed]:
            tell(f"warning: the job lacks {some(absent)}, so what was found of them stands")
        chosen = {short_name(host) for host in (*failed, *partners)}
        return replace(placement, hosts=[host for host in placement.hosts if short_name(host) in chosen])
