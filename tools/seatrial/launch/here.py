# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Starts a command as several ranks of this host: `here.py COUNT COMMAND...`. Unlike torchrun, it needs no torch."""

import os
import subprocess
import sys

from seatrial.cluster.variables import Ranks


def main(count: int, command: list[str]) -> int:
    environments = ({**os.environ, **Ranks(rank, count, rank, count).variables()} for rank in range(count))
    ranks = [subprocess.Popen(command, env=env) for env in environments]
    return max(abs(rank.wait()) for rank in ranks)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
