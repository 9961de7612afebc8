# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What a result was measured with, and what differs between two."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from seatrial.base.console import tell
from seatrial.base.errors import describe_os_error
from seatrial.base.secrets import redact_all
from seatrial.benchmark.records import Run
from seatrial.cluster.environment import merged
from seatrial.launch.session import Session
from seatrial.results.result import Result
from seatrial.spec.case import Case
from seatrial.spec.case_files import files_of
from seatrial.spec.requirements import installed_versions

_OF_ONE_START = ("output_dir", "resumed_after_step", "ranks", "model_by_default")


def environment_of(session: Session, cases: Sequence[Case], results: Iterable[Result]) -> dict[str, str]:
    """What the runs' ranks saw, and what only the launcher knows."""
    found = merged(filter(None, (each.summary.get("environment") for each in results)))
    site, container = session.system.site, session.options.container  # As given: the session adds its job's name.
    found["site"] = site.name
    found |= {f"site: {key}": _text(value) for key, value in redact_all(site.stated()).items()}
    if container:
        return found | {"container": " ".join(redact_all(list(container)))}
    for case in cases:
        found |= installed_versions(case)
        try:
            found[f"{case.name}: digest of its code"] = _digest(case)
        except OSError as error:  # The runs are made, and must not be lost for this.
            tell(f"warning: a change to the code of {case.name} will not show: {describe_os_error(error)}")
    return found


def _digest(case: Case) -> str:
    modules = [case.script_path] if case.is_lone_script else [case.home / path for path in files_of(case)]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in modules if path.suffix == ".py")).hexdigest()[:12]


def settings_of(result: Result, runs: Sequence[Run]) -> dict[str, str]:
    """Versions, the driver, variables, the site and flags."""
    config = {name: value for name, value in result.config.items() if name not in _OF_ONE_START}
    found = result.versions | result.summary.get("environment", {}) | config
    for run in runs:
        shown = {name: value for name, value in run.conditions.items() if name != "flags"}
        found |= {f"{run.title}: {name}": value for name, value in shown.items()}
    return {name: _text(value) for name, value in redact_all(found).items() if value not in (None, [], "")}


def changes(before: dict[str, str], after: dict[str, str]) -> list[list[str]]:
    """Rows of a name and its two values. Of a run that only one side has, the conditions are no change."""
    return [
        [name, before.get(name, "-"), after.get(name, "-")]
        for name in before | after
        if before.get(name) != after.get(name) and (_is_of_all_runs(name) or (name in before and name in after))
    ]


def _is_of_all_runs(name: str) -> bool:
    return ": " not in name or name.startswith("site: ")


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return json.dumps(value, sort_keys=True, ensure_ascii=False) if isinstance(value, dict) else str(value)
