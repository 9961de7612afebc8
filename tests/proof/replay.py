# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`python -m tests.proof.replay ARCHIVE`: does today's code make of a proof's records what it made of them then?"""

import json
import re
import sys
import tarfile
import tempfile
from pathlib import Path

from seatrial.probes.fabric import transport_in
from seatrial.results.result import Check, Result, read_result
from tests.proof import nvml
from tests.support import seatrial


def replay(archive):
    with tempfile.TemporaryDirectory(prefix="seatrial-") as name, tarfile.open(archive) as packed:
        folder = Path(name)
        for entry in packed:  # It is somebody else's, so it gets to write only plain files, and only here.
            if entry.isfile() and (path := (folder / entry.name).resolve()).is_relative_to(folder.resolve()):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(packed.extractfile(entry).read())
        checks = [_judged_again(path.parent) for path in sorted(folder.glob("*/measurements.jsonl"))]
        checks += [*_nvml(folder / "nvml.json"), *_nccl(folder)]
    return Result("replay", checks or [Check.missing("replay", "the archive has nothing to replay")])


def _judged_again(folder):
    then = {check.name: check.status for check in read_result(folder).checks}
    checks = json.loads(seatrial("judge", folder, "--json", code=None).stdout)["checks"]
    now = {check["name"]: check["status"] for check in checks}
    changed = [
        f"{name}: {then.get(name)}, now {now.get(name)}" for name in then | now if then.get(name) != now.get(name)
    ]
    return Check.of(folder.name, not changed, "; ".join(changed) or f"its {len(now)} checks are judged as then")


def _nvml(path):
    if path.exists() and (recorded := json.loads(path.read_text()))["calls"]:
        now = nvml.replay(recorded)
        is_same = now == recorded["health"]
        yield Check.of("nvml", is_same, f"{len(recorded['calls'])} answers read as then" if is_same else f"now: {now}")


def _nccl(folder):
    texts = [path.read_text(errors="replace") for path in folder.rglob("nccl/*.log")]
    if connected := [text for text in texts if re.search("Init COMPLETE|Using network", text)]:
        found = [transport_in(text) for text in connected]
        yield Check.of("nccl", all(found), f"{len(found)} logs name {', '.join(map(str, dict.fromkeys(found)))}")


if __name__ == "__main__":
    result = replay(Path(sys.argv[1]))
    result.show()
    sys.exit(result.exit_code)
