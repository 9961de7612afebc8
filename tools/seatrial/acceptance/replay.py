# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Judges a run again, from its file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from seatrial.acceptance import measurements
from seatrial.acceptance.checks import PROCEDURES
from seatrial.acceptance.judging.conclusion import concluded
from seatrial.acceptance.judging.tally import Tally
from seatrial.acceptance.judging.verdict import Verdict
from seatrial.acceptance.measurements import Cycle, Ended, Expectations, Header, Record, Resumed, read_records
from seatrial.base.console import some
from seatrial.base.errors import UsageError
from seatrial.results.result import FAIL, Check, Result
from seatrial.results.seal import OF_MEASUREMENTS, sha256_of_lines

CYCLES = "cycles"


def replay(path: Path, stated: Expectations) -> Result:
    """What is not `stated` is as the run had it."""
    header, records = opened(path)
    own = header.expectations
    compared = stated if stated.baseline else own
    is_burn_in = header.plan.is_burn_in
    if not stated.contract.is_empty and (is_burn_in or own.amends):
        what = f"one of its {CYCLES}" if is_burn_in else "the run that it amends"
        raise UsageError(f"{path} lacks the measurements that another contract would need. Judge {what}.")
    contract = own.contract if stated.contract.is_empty else stated.contract.redacted()
    expected = Expectations(contract, compared.baseline, compared.margin, stated.strict or own.strict, own.amends)
    header = msgspec.structs.replace(header, expectations=expected)
    with _fitting_together(path):
        if is_burn_in:
            tally = tally_of(header, records)
            if unrecorded := unrecorded_cycle(path.parent, tally):
                tally.add(unrecorded)
            result = concluded(tally.result(latest_cycle(path.parent, tally)), header, is_complete=tally.is_complete)
            if changed := changed_cycles(path.parent, tally):
                result.checks.append(
                    Check("seal of the cycles", FAIL, f"the measurements of cycle {some(changed)} have changed")
                )
        else:
            verdict = _verdict_of(header, records)
            result = concluded(verdict.result(), header, is_complete=verdict.is_complete)
    result.summary[OF_MEASUREMENTS] = sha256_of_lines(path)
    return result


def opened(path: Path) -> tuple[Header, Iterator[Record]]:
    records = read_records(path)
    header = next(records)
    assert isinstance(header, Header)
    if strangers := [name for name in header.plan.checks if name not in PROCEDURES]:
        raise UsageError(f"{path} has the check {strangers[0]!r}, which this seatrial does not know")
    return header, records


def tally_of(header: Header, records: Iterator[Record]) -> Tally:
    tally = Tally(header)
    for record in records:
        if isinstance(record, Cycle | Resumed | Ended):
            tally.add(record)
    return tally


def cycle_folder(folder: Path, number: int) -> Path:
    return folder / CYCLES / f"{number:04}"


def latest_cycle(folder: Path, tally: Tally) -> Result | None:
    """None where only the burn-in's own file was passed on."""
    sealed = [number for number, sha256 in tally.hashes.items() if sha256]
    path = measurements.file_in(cycle_folder(folder, tally.last_complete or max(sealed, default=0)))
    return _verdict_of(*opened(path)).result() if path else None


def unrecorded_cycle(folder: Path, tally: Tally) -> Cycle | None:
    """The one in which the job was killed. What it had found until then counts."""
    path, verdict = cycle_folder(folder, tally.number + 1) / measurements.FILE, None
    with contextlib.suppress(UsageError):  # A host that dies may leave any garbage at the file's end.
        header, records = opened(path)
        verdict = Verdict(header, PROCEDURES)
        for record in records:
            verdict.add(record)
    if verdict is None:
        return None
    result = verdict.result()
    time, lost = tally.seconds + result.summary["seconds"], list(verdict.evidence.lost)
    return tally.digest(result, lost, "", time=time, is_complete=verdict.is_complete)


def changed_cycles(folder: Path, tally: Tally) -> list[int]:
    kept = {
        number: measurements.file_in(cycle_folder(folder, number)) for number, sha256 in tally.hashes.items() if sha256
    }
    return [number for number, path in kept.items() if path and sha256_of_lines(path) != tally.hashes[number]]


def _verdict_of(header: Header, records: Iterator[Record]) -> Verdict:
    verdict = Verdict(header, PROCEDURES)
    for record in records:
        verdict.add(record)
    return verdict


@contextlib.contextmanager
def _fitting_together(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, ValueError, TypeError, ArithmeticError) as error:
        raise UsageError(f"{path}: its records do not fit together, as if it was edited ({error!r})") from None
