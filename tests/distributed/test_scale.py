# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What grows with the job: files, sockets, the store's traffic, and the tree that small values travel on."""

import json
import math
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.distributed.tree import children_of, parent_of
from tests.benchmarks.start_up import measure
from tests.ranks import NAME_HOSTS, Job, host_per_rank
from tests.support import SEATRIAL, result_of, run


def with_limit(soft, hard=None):
    hard = hard or "resource.getrlimit(resource.RLIMIT_NOFILE)[1]"
    return f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))\n"


@given(st.integers(1, 40_000))
def test_the_tree_has_every_rank_once_and_in_order(size):
    def below(rank):
        children = children_of(rank, size)
        assert len(children) <= math.ceil(math.log2(size)) and all(parent_of(child) == rank for child in children)
        return [rank, *(each for child in children for each in below(child))]

    assert below(0) == list(range(size))


def test_values_of_any_size_reach_every_rank_while_another_thread_talks():
    source = """
    import concurrent.futures, seatrial
    from seatrial.distributed import runtime
    rank = seatrial.setup_torch("cpu")
    sums = concurrent.futures.ThreadPoolExecutor().submit(
        lambda: [runtime.reduced(sum, rank * n, "sums") for n in range(30)]
    )
    for size in (0, 1, 3 << 20):
        assert runtime.gather(bytes([rank]) * size) == [bytes([each]) * size for each in range(11)]
        assert runtime.dealt(lambda values: values[::-1], (rank, size)) == (10 - rank, size)
        assert runtime.from_rank(7, rank) == 7 and runtime.collected(rank) == ([] if rank else list(range(11)))
    equal = runtime.gather([])
    assert equal[0] is not equal[1] and sums.result() == [55 * n for n in range(30)]
    """
    Job(11, source).finish()


@pytest.mark.parametrize(("size", "limit"), [(24, 64), pytest.param(128, 256, marks=pytest.mark.cluster)])
@pytest.mark.timeout(1600)
def test_ranks_train_and_save_under_a_low_soft_limit_with_few_sockets_each(size, limit):
    counts = measure(size, "cpu", with_limit(limit))
    assert result_of(f"out-{size}")["by_name"]["checkpoint"]["status"] == "PASS"
    assert limit < counts["files of rank 0"] < 3 * size + 128
    assert counts["most sockets of another rank"] <= 5 * math.log2(size)
    assert counts["requests to the store"] <= 14 * size * math.log2(size)


def test_a_hard_limit_that_is_too_low_is_refused_at_once_and_blames_no_host():
    output = Job(2, "import seatrial\nwith seatrial.start_run('out'): pass", before=with_limit(100, 100)).finish(2)
    assert "134 open files" in output and "--exclude" not in output and not Path("out").exists()


def test_a_script_with_a_group_of_its_own_gets_the_files_too():
    show = "import os, resource as r; print([r.prlimit(each, r.RLIMIT_NOFILE)[0] for each in (0, os.getppid())])"
    printed = run(
        "sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh", *SEATRIAL, "launch", "-n2", sys.executable, "-c", show
    )
    assert [min(json.loads(line)) > 1024 for line in printed.stdout.splitlines()] == [True, True]


def test_a_rank_that_dies_before_a_first_contact_is_named():
    """gloo then waits for a connection that never comes (pytorch/gloo#520)."""
    source = """
    import os, signal, torch, seatrial
    with seatrial.start_run("out", device="cpu", timeout=6) as run:
        group = torch.distributed.new_group()
        seatrial.distributed.gather(0)
        if run.world.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        torch.distributed.all_reduce(torch.ones(1), group=group)
    """
    env = lambda rank: host_per_rank(rank) | {"TORCH_GLOO_LAZY_INIT": 1}  # noqa: E731
    Job(4, source, env=env, before=NAME_HOSTS).finish([1, 1, -signal.SIGKILL, 1])
    assert [check["hosts"] for check in result_of("out")["checks"]] == [["wren2"]]
