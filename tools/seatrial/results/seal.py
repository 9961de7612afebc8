# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The SHA-256 of an acceptance's measurements and of its result, by which a later change shows."""

import hashlib
import json
from pathlib import Path
from typing import Any

from seatrial.base.text import read_lines
from seatrial.results.result import Result

OF_MEASUREMENTS, OF_RESULT = "measurements_sha256", "result_sha256"


def sha256_of_lines(path: Path) -> str:
    """What sha256sum says of the file as it was written, also if it has since been packed or got other line endings."""
    digest = hashlib.sha256()
    for _, line in read_lines(path, is_a_log=True):
        digest.update(line.encode() if line.strip() else b"")
    return digest.hexdigest()


def sha256_of_result(body: dict[str, Any]) -> str:
    """Of its content, with the keys sorted and without this very figure."""
    summary = {key: value for key, value in body.get("summary", {}).items() if key != OF_RESULT}
    return hashlib.sha256(json.dumps(body | {"summary": summary}, sort_keys=True).encode()).hexdigest()


def seal(result: Result) -> None:
    result.summary[OF_RESULT] = sha256_of_result(json.loads(result.to_json()))


def changes_since_sealed(stored: dict[str, Any], measurements_sha256: str | None) -> list[str]:
    """`stored` is a result.json that has a seal."""
    summary, changes = stored["summary"], []
    if measurements_sha256 and summary.get(OF_MEASUREMENTS) != measurements_sha256:
        changes.append(f"the measurements have changed: their SHA-256 was {summary.get(OF_MEASUREMENTS)}")
    if summary.get(OF_RESULT) != sha256_of_result(stored):
        changes.append("result.json has changed since it was written")
    return changes
