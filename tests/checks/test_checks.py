# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Each check must pass when healthy, and fail, naming the culprit, when its fault is planted."""

import itertools
import json
import signal
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from seatrial.checks import collectives, compute, fabric, links, placement
from seatrial.checks.harness.catalog import catalog
from seatrial.checks.harness.trial import Trial
from seatrial.distributed.runtime import World
from seatrial.results.baseline import compare_speeds
from seatrial.results.result import Check, Result
from tests.ranks import NAME_HOSTS, Job, host_per_rank
from tests.support import ROOT, SEATRIAL, background, result_of, script, seatrial, wait_for

ON_RANKS = [name for name, entry in catalog().items() if not entry.on_launcher]


def on_three_hosts(names, inject=None, folders=None):
    """The checks by name, from the real worker. Each rank acts as a host."""
    settings = {
        "checks": names,
        "device": "cpu",
        "timeout": 100,
        "inject": inject,
        "min_busbw": None,
        "duration": 0,
        "folder": ".",
    }
    events = script("events", "")
    env = lambda rank: host_per_rank(rank) | {"SEATRIAL_STATUS_FILE": events}  # noqa: E731
    worker = ROOT / "tools/seatrial/checks/harness/worker.py"
    Job(
        3, worker, json.dumps(settings | {"every_node_reports": False}), env=env, before=NAME_HOSTS, folders=folders
    ).finish()
    return [
        check
        for line in events.read_text().splitlines()
        for check in json.loads(line).get("news", {}).get("checks", ())
    ]


def alarms(checks):
    return {check["name"]: (check["status"], check["hosts"]) for check in checks if check["status"] in ("WARN", "FAIL")}


def test_healthy_hosts_raise_no_alarm_however_often_they_are_asked():
    checks = on_three_hosts(ON_RANKS + ["compute", "links"] * 8)
    assert not alarms(checks)
    assert {check["name"] for check in checks if check["status"] == "SKIP"} == {
        "fabric",
        "fabric speed",
        "placement mixed",
    }


def test_a_corrupt_rank_is_named_by_every_check_of_values():
    names = ["collectives", "compute", "placement", "ddp", "fsdp", "tp", "pipeline", "checkpoint"]
    assert alarms(on_three_hosts(names, "corrupt:rank=1")) == dict.fromkeys(names, ("FAIL", ["wren1"]))


def test_a_slow_rank_and_an_unshared_folder_are_named():
    found = alarms(on_three_hosts(["links", "compute", "checkpoint"], "slow:rank=2", folders="aab"))
    assert found == dict.fromkeys(["links", "compute speed", "checkpoint"], ("WARN", ["wren2"]))


def test_a_hang_costs_one_check_and_the_results_come_in_every_form():
    flags = ("--only=fabric,compute,placement,ddp", "--inject=hang:rank=1,step=2", "--min-busbw=1e5", "--timeout=15")
    printed = json.loads(seatrial("test", "-n", 2, "--device=cpu", *flags, "--output_dir=out", "--json", code=1).stdout)
    result = result_of("out")
    assert (
        printed["checks"] == result["checks"]
        and printed["verdict"] == "FAIL"
        and printed["topology"]["world_size"] == 2
    )
    assert set(alarms(result["checks"])) == {"fabric speed", "compute"} and result["by_name"]["ddp"]["status"] == "PASS"
    assert result["by_name"]["compute"]["detail"].startswith("rank 1 on")
    suite = ElementTree.parse("out/junit.xml").getroot()
    assert suite.get("failures") == "2" and [
        case.get("name") for case in suite if case.find("failure") is not None
    ] == ["fabric speed", "compute"]


def test_a_soak_test_repeats_and_ctrl_c_keeps_what_was_measured():
    with background(
        *SEATRIAL, "test", "-n", 2, "--device=cpu", "--only=ddp", "--duration=1h", "--output_dir=out", log="log"
    ) as soak:
        wait_for(lambda: "round 3" in Path("log").read_text())
        soak.send_signal(signal.SIGINT)
        assert soak.wait(100) == 130
    result = result_of("out")
    assert (
        result["verdict"] == "INTERRUPTED"
        and result["summary"]["rounds"] >= 2
        and result["by_name"]["ddp"]["status"] == "PASS"
    )
    assert "Traceback" not in Path("log").read_text()


def test_the_recovery_drill_passes_and_can_fail():
    assert "with equal losses" in " ".join(seatrial("test", "-n", 2, "--device=cpu", "--only=recovery").stdout.split())
    assert (
        "--exclude="
        in seatrial("test", "-n", 2, "--device=cpu", "--only=recovery", "--inject=nan:rank=1", code=1).stdout
    )


def test_a_baseline_fails_speed_and_not_correctness():
    def result(speed, ranks=2):
        return Result("test", [Check("links", "PASS", "", speeds={"GB/s": speed})], topology={"world_size": ranks})

    def verdicts(now):
        return [(check.name, check.status) for check in compare_speeds(now, result(10), 0.2)]

    assert (verdicts(result(8.1)), verdicts(result(7.9))) == (
        [("links against baseline", "PASS")],
        [("links against baseline", "FAIL")],
    )
    assert verdicts(result(10, ranks=4)) == [("baseline", "WARN")]


def test_bus_bandwidth_factors_are_those_of_nccl_tests():
    assert [collectives.bus_factor(name, 8) for name in collectives.OPERATIONS] == [1.75, 0.875, 0.875, 1, 0.875, 1]


def test_sockets_on_an_efa_instance_fail():
    """The log lines are in NCCL's format; no NCCL runs here."""
    efa = fabric.transport_in(
        "NCCL INFO NET/OFI Selected Provider is efa (found 4 nics)\nNCCL INFO Using network Libfabric\n"
    )
    tcp = fabric.transport_in(
        "NCCL INFO NET/OFI Selected provider is tcp, fabric is x\nNCCL INFO Using network Libfabric\n"
    )
    sockets = fabric.transport_in("NCCL INFO NET/IB : No device found.\nNCCL INFO Using network Socket\n")
    trial = Trial(World(0, 2, 0, 1, torch.device("cpu"), "nccl", ("a", "b")), None, Path(), None, Path())
    cases = ([(efa, True)] * 2, [(efa, True), (sockets, True)], [(tcp, True)] * 2, [(sockets, False)] * 2)
    assert [(check.status, check.hosts) for check in (fabric.judge_transport(trial, case) for case in cases)] == [
        ("PASS", []),
        ("FAIL", ["b"]),
        ("FAIL", ["a", "b"]),
        ("PASS", []),
    ]


@given(st.integers(2, 40))
def test_every_pair_meets_once_in_parallel_rounds(count):
    rounds = links.rounds(count)
    assert len(rounds) <= count and sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(count), 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in rounds)


def test_one_slow_link_blames_its_two_ends_only():
    figures = dict.fromkeys(itertools.combinations(range(6), 2), (10.0, 1e-5)) | {(1, 4): (1.0, 1e-5)}
    check = links.judge(list("abcdef"), figures, 2)
    assert check.hosts == ["b", "e"] and "the link b - e is slow" in check.detail
    assert replace(links.judge(list("abcdef"), figures | {(1, 4): (10.0, 0.1)}, 2), detail="").hosts == ["b", "e"]


def test_one_flipped_bit_loses_the_vote_among_like_devices():
    same, other = ("H100", 0), ("A100", 0)
    assert compute.wrong_ranks([(same, "x", 0), (same, "y", 0), (same, "x", 0), (other, "z", 0)]) == [1]
    assert compute.wrong_ranks([(same, "x", 0), (same, "y", 1e-3)]) == [1]


def test_a_misplaced_tensor_is_found_among_fake_devices():
    accelerator, batch = torch.device("meta"), torch.zeros(8, 2, dtype=torch.long)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert placement.step(placement.Mixed(accelerator), batch, lambda gradient: gradient) == []
        moved = placement.step(placement.Mixed(accelerator), batch, lambda gradient: gradient.to(accelerator))
        assert moved == [f"the {name}'s collective is on meta, not cpu" for name in ("table", "head")]
        model = placement.Mixed(accelerator)
        model.body = torch.nn.Parameter(torch.zeros(32, 32))
        assert "the body's parameter is on cpu, not meta" in placement.step(model, batch, lambda gradient: gradient)


@pytest.mark.parametrize("name", catalog())
def test_every_check_is_explained(name):
    assert len(catalog()[name].summary) > 40
