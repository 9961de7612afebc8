# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A burn-in: cycles of all checks with rests between them, in files that stay small and outlive the job."""

import contextlib
import gzip
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec

from seatrial import protocol
from seatrial.acceptance import measurements as records
from seatrial.acceptance.judging.conclusion import concluded
from seatrial.acceptance.judging.tally import Tally
from seatrial.acceptance.judging.verdict import Verdict
from seatrial.acceptance.measurements import Expectations, Header
from seatrial.acceptance.replay import cycle_folder, latest_cycle, opened, tally_of, unrecorded_cycle
from seatrial.base.console import tell
from seatrial.base.errors import Failure, UsageError
from seatrial.base.files import atomic_writer, write_atomically
from seatrial.protocol import Kind
from seatrial.results.result import Result, timestamp
from seatrial.results.seal import OF_MEASUREMENTS

SHARE_OF_REST = 0.1
_CYCLES_KEPT_FOR_FAULTS = 8


class Cycles(Protocol):
    """What a burn-in needs of a cluster. Tests put a simulated one behind it."""

    def run_cycle(self, header: Header, folder: Path) -> tuple[Verdict, str]:
        """An acceptance, which records itself in `folder`. Returns the SHA-256 of that file too."""

    def rest(self, seconds: float) -> None: ...

    def wall_clock(self) -> float: ...


def can_resume(folder: Path, header: Header) -> bool:
    """Whether `folder` has an unfinished burn-in that was asked for in the same way."""
    with contextlib.suppress(UsageError):
        earlier, rest = opened(folder / records.FILE)
        wanted = (header.plan, header.per_node, records.raw(header.expectations))
        is_alike = (earlier.plan, earlier.per_node, records.raw(earlier.expectations)) == wanted
        return header.plan.is_burn_in and is_alike and not tally_of(earlier, rest).is_complete
    return False


class BurnIn:
    def __init__(self, folder: Path, header: Header, publish: Callable[[Result], None]) -> None:
        """It goes on with the one in `folder`, if that has one."""
        self._folder, self._header, self._publish = folder, header, publish
        self._lines: list[bytes] = []
        self._latest: Result | None = None
        if not (folder / records.FILE).exists():
            self._tally = Tally(header)
            self._lines.append(protocol.encode(header))
            return
        earlier, rest = opened(folder / records.FILE)
        self._tally = Tally(earlier)
        self._lines.append(protocol.encode(earlier))
        for record in rest:
            assert isinstance(record, records.Cycle | records.Resumed | records.Ended)
            self._add(record)
        if unrecorded := unrecorded_cycle(folder, self._tally):
            self._add(unrecorded)
        self._add(records.Resumed(header.started, header.occasion))
        self._latest = latest_cycle(folder, self._tally)
        tell(f"going on with the burn-in in {folder}, after {self._tally.number} cycles")

    @property
    def stop(self) -> protocol.Failed | None:
        return self._tally.ended.stop if self._tally.ended else None

    def run(self, cluster: Cycles, shortest_cycle: float) -> Result:
        plan, tally = self._header.plan, self._tally
        assert plan.budget and plan.cycle
        began, stop = cluster.wall_clock() - tally.seconds, None

        def seconds_left() -> float:
            return (plan.budget or 0) - (cluster.wall_clock() - began)

        self._write(is_final=False)
        shortest, rest = max(plan.cycle / 2, shortest_cycle), SHARE_OF_REST * plan.cycle
        while seconds_left() >= shortest:
            tell(f"cycle {tally.number + 1}, with {seconds_left() / 3600:.3g} hours left")
            verdict = self._run_cycle(cluster, min(plan.cycle, seconds_left()), began)
            stop = verdict.stop
            if stop or not verdict.evidence.hosts or seconds_left() - rest < shortest:
                break
            self._write(is_final=False)
            try:
                cluster.rest(rest)
            except Failure as failure:
                if failure.kind is not Kind.INTERRUPTED:
                    raise
                stop = failure.event()
                break
        self._add(records.Ended(round(cluster.wall_clock() - began, 1), stop=stop))
        return self._write(is_final=True)

    def _run_cycle(self, cluster: Cycles, seconds: float, began: float) -> Verdict:
        header, tally = self._header, self._tally
        home, seconds = cycle_folder(self._folder, tally.number + 1), round(seconds)
        contract = header.expectations.contract
        of_cycle = msgspec.structs.replace(
            header,
            started=timestamp(cluster.wall_clock()),
            plan=msgspec.structs.replace(header.plan, budget=seconds, cycle=seconds),
            expectations=Expectations(contract.for_some_hosts() if header.expectations.amends else contract),
        )
        verdict, sha256 = cluster.run_cycle(of_cycle, home)
        result, time, lost = verdict.result(), cluster.wall_clock() - began, list(verdict.evidence.lost)
        self._add(tally.digest(result, lost, sha256, time=time, is_complete=verdict.is_complete))
        if tally.last_complete in (0, tally.number):
            self._latest = result
        return verdict

    def _add(self, record: records.Cycle | records.Resumed | records.Ended) -> None:
        self._tally.add(record)
        self._lines.append(protocol.encode(record))

    def _write(self, *, is_final: bool) -> Result:
        """The file is written whole each time, so a disk that was full for a while costs no cycle."""
        tally, path = self._tally, self._folder / records.FILE
        result = concluded(tally.result(self._latest), tally.header, is_complete=tally.is_complete)
        result.summary[OF_MEASUREMENTS] = hashlib.sha256(b"".join(self._lines)).hexdigest()
        try:
            write_atomically(path, b"".join(self._lines))
            self._thin_out()
            if not is_final:
                self._publish(result)
        except Failure as failure:
            tell(f"warning: {failure} The burn-in goes on.")
        return result

    def _thin_out(self) -> None:
        """The first cycle stays, and so do the last and those in which the first few faults showed."""
        tally = self._tally
        kept = {1, tally.number, tally.last_complete, *tally.with_new_faults[:_CYCLES_KEPT_FOR_FAULTS]}
        for number in tally.hashes:
            home = cycle_folder(self._folder, number)
            if number not in kept:
                shutil.rmtree(home, ignore_errors=True)
            elif (plain := home / records.FILE).exists():
                with (
                    atomic_writer(home / f"{records.FILE}.gz") as packed,
                    plain.open("rb") as source,
                    gzip.GzipFile(records.FILE, "wb", 1, packed) as stream,
                ):
                    shutil.copyfileobj(source, stream)
                plain.unlink()
