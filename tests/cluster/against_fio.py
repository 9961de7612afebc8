# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`make fio`: what `--storage` measures, beside the lines for fio that a certificate gives. It needs root."""

import json
import sys
import tempfile
from pathlib import Path

from seatrial.acceptance.judging.vendor import fio_lines
from tests.cluster.drill import in_allocation
from tests.cluster.faults import FaultLab
from tests.cluster.labs import install

MEGABYTES = (50, 400, 0)  # The last has no limit.
MOST_DIFFERENCE = 0.15


def main():
    install("fio")
    differences = []
    print("| Limit, MB/s | Measure | seatrial | fio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="fio-") as home, FaultLab(Path(home), 1, metered=False) as lab:
        folder = lab.mount_storage()
        for megabytes in MEGABYTES:
            lab.limit_disk("node1", megabytes)
            result = json.loads(in_allocation(lab, "accept", "--only=storage", "--json", *lab.flags))
            speeds = next(check["speeds"] for check in result["checks"] if check["name"] == f"storage {folder} speed")
            write, read, small = (
                json.loads(lab.lab("run", "srun", "sh", "-c", f"{line} --output-format=json").stdout)["jobs"][0]
                for line in fio_lines(str(folder), 128 << 20)
            )
            theirs = (write["write"]["bw_bytes"] / 1e9, read["read"]["bw_bytes"] / 1e9, small["read"]["iops"])
            for (name, ours), by_fio in zip(speeds.items(), theirs, strict=False):
                measure = name.removesuffix(str(folder)).rsplit(maxsplit=1)[0]
                print(f"| {megabytes or 'none'} | {measure} | {ours:.5g} | {by_fio:.5g} |", flush=True)
                differences += [abs(ours / by_fio - 1)] if megabytes and "GB/s" in name else []
    sys.exit(max(differences) > MOST_DIFFERENCE)


if __name__ == "__main__":
    main()
