# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""One file with all that a proof has shown, and no secret. It leaves out weights, caches and whole traces."""

import collections
import contextlib
import csv
import io
import json
import re
import tarfile

from seatrial.base.files import atomic_writer
from seatrial.base.secrets import holds_secret, redact

_LOGS = ("logs/*.log", "nccl/*.log", "*/nccl/*.log", "*/ranks.log", "*/profile/*.txt")
# seatrial has redacted these as it wrote them, and an acceptance's carry checksums. NVML's answers are hexadecimal.
_RECORDS = ("result.json", "nvml.json", "*/result.json", "*/metrics.jsonl", "*/measurements.jsonl")
_MOST_LOG_BYTES = 4 << 20


def pack(folder):
    target = folder / "gpu-proof.tar.gz"
    with atomic_writer(target) as stream, tarfile.open(fileobj=stream, mode="w:gz") as archive:

        def add(path, content):
            entry = tarfile.TarInfo(str(path.relative_to(folder)))
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))

        for path in _files(folder, _RECORDS):
            add(path, path.read_bytes())
        for path in _files(folder, _LOGS):
            add(path, _without_secrets(path.read_bytes()[:_MOST_LOG_BYTES].decode(errors="replace")).encode())
        for path in _files(folder, ["*/profile/*.trace.json"]):
            with contextlib.suppress(ValueError):  # It is still being written.
                add(path.with_name(path.name.replace(".trace.json", ".kernels.csv")), _by_kernel(path).encode())
    return target


def _files(folder, patterns):
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def _without_secrets(text):
    """NCCL also prints what it has read from nccl.conf, which this process does not know."""

    def blanked(found):
        return f"{found[1]}{found[2]}***" if holds_secret(found[1], found[3]) else found[0]

    return redact(re.sub(r"(\w+)( set (?:by environment )?to )(.*)", blanked, text))


def _by_kernel(trace):
    """The device's kernels; on a device that has none to show, the operators."""
    events = json.loads(trace.read_text())["traceEvents"]
    timed = [each for each in events if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    spans = collections.defaultdict(list)
    for event in timed or (each for each in events if each.get("cat") == "cpu_op"):
        spans[event["name"]].append(event["dur"])
    table = io.StringIO()
    rows = sorted(((round(sum(own), 1), len(own), name) for name, own in spans.items()), reverse=True)
    csv.writer(table).writerows([("microseconds", "calls", "kernel" if timed else "operator"), *rows])
    return table.getvalue()
