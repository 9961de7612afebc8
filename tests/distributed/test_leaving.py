# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A run that passed exits with 0."""

import json
import sys

import pytest

from tests.support import ROOT, SEATRIAL, run, script


def test_an_adopted_group_ends_at_exit_after_the_scripts_own_handlers():
    source = """
import atexit, torch.distributed as dist, seatrial
end = dist.destroy_process_group
dist.destroy_process_group = lambda: (end(), print("ended", flush=True))
dist.init_process_group("gloo")
atexit.register(lambda: (dist.barrier(), print("own handler", flush=True)))
seatrial.setup_torch("cpu")
"""
    printed = run(*SEATRIAL, "launch", "-n1", sys.executable, script("t.py", source)).stdout
    assert [line for line in printed.splitlines() if "Gloo" not in line] == ["own handler", "ended"]


@pytest.mark.release
@pytest.mark.timeout(2400)
def test_no_rank_aborts_though_gloos_threads_come_late():
    printed = run(sys.executable, "-m", "tests.distributed.exits", 200, env={"PYTHONPATH": ROOT}, timeout=2300).stdout
    assert json.loads(printed) == {"0": 400}
