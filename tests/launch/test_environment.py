# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Hosts, ranks, ports and threads, from environments as the launchers set them."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.base.errors import UsageError
from seatrial.cluster import cpus
from seatrial.cluster.hostfile import read_hostfile
from seatrial.cluster.hostlist import expand_hosts
from seatrial.cluster.machine import read_machine
from seatrial.cluster.ranks import detect_ranks, device_index, master_address, master_port
from seatrial.cluster.schedulers import detect_scheduler
from tests.support import script, seatrial


def test_slurm_host_lists_need_no_scontrol():
    found = json.loads(seatrial("env", "--json", env={"SLURM_JOB_NODELIST": "a1,b[001,003],c7", "PATH": ""}).stdout)
    assert (found["scheduler"], found["hosts"], found["master_addr"]) == ("slurm", ["a1", "b001", "b003", "c7"], "a1")
    assert (found["site"], found["rank"], found["world_size"], found["local_rank"], found["local_world_size"]) == (
        "generic",
        0,
        1,
        0,
        1,
    )
    assert expand_hosts("row-[3-4]-[08-09]") == ["row-3-08", "row-3-09", "row-4-08", "row-4-09"]


@given(
    st.lists(
        st.tuples(
            st.from_regex(r"[a-z][a-z-]{0,4}", fullmatch=True),
            st.integers(1, 4),
            st.lists(st.tuples(st.integers(0, 1200), st.integers(0, 12)), min_size=1, max_size=3),
        ),
        max_size=4,
    )
)
def test_any_host_list_expands_to_its_names(groups):
    text = ",".join(
        f"{name}[{','.join(f'{first:0{width}}-{first + more:0{width}}' for first, more in spans)}]"
        for name, width, spans in groups
    )
    assert expand_hosts(text) == [
        name + str(n).zfill(width)
        for name, width, spans in groups
        for first, more in spans
        for n in range(first, first + more + 1)
    ]


@pytest.mark.parametrize("text", ["n[1-999999999]", "n[1-999]x[1-999]", "n[3-1]", "n[1-", "n[a]", "n]"])
def test_bad_and_absurd_host_lists_are_refused(text):
    with pytest.raises(UsageError, match="host list"):
        expand_hosts(text)


def test_host_files_count_slots_and_keep_order():
    for body, slots in {
        "finch2\n" * 3 + "finch1\n" * 3: {"finch2": 3, "finch1": 3},
        "finch1\n" * 6: {"finch1": 6},
        " a SLOTS = 4 max_slots=8 # x\nb : 2\nA\nc[1-2]\n": {"a": 5, "b": 2, "c1": None, "c2": None},
    }.items():
        assert list(read_hostfile(script("nodes", body)).items()) == list(slots.items())
        assert detect_scheduler({"PBS_NODEFILE": "nodes", "PBS_JOBID": "7[2].pbs"}, "x").hosts == list(slots)


def test_uneven_srun_tasks():
    step = {"SLURM_JOB_NODELIST": "wren[1-4]", "SLURM_NTASKS": "7"} | dict.fromkeys(
        ("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), "2(x3),1"
    )
    ranks = [detect_ranks(step | {"SLURM_PROCID": str(rank)}) for rank in range(7)]
    assert [(each.size, each.local_size, each.local_rank) for each in ranks] == [(7, 2, 0), (7, 2, 1)] * 3 + [(7, 1, 0)]
    assert master_address(step, ranks[3]) == "wren1"


STEP = "SLURM_PROCID=1 SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_TASKS_PER_NODE=1(x2) SLURM_LOCALID=0 "


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, 0, 1)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", (0, 1, 0, 1)),  # a batch script, outside srun
        (STEP + "PMI_RANK=1 PMI_SIZE=2", (1, 2, 0, 1)),
        (STEP + "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", (5, 8, 1, 4)),
        (STEP + "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", (3, 4, 1, 2)),
        ("PMI_RANK=6 PMI_SIZE=8 PMI_LOCAL_RANK=2 PMI_LOCAL_SIZE=4", (6, 8, 2, 4)),
        ("PALS_RANKID=13 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=12 PBS_NODEFILE=nodes", (13, 24, 1, 12)),
        (
            "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2",
            (3, 4, 1, 2),
        ),
    ],
)
def test_ranks_under_each_launcher(variables, expected):
    script("nodes", "a\nb\n")
    ranks = detect_ranks(dict(pair.split("=") for pair in variables.split()))
    assert (ranks.rank, ranks.size, ranks.local_rank, ranks.local_size) == expected


def test_a_task_that_sees_one_gpu_takes_it():
    assert (device_index(3, 1), device_index(3, 4), device_index(4, 4)) == (0, 3, None)


def test_jobs_and_steps_get_ports_of_their_own_and_the_users_wins():
    ports = {
        master_port({"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)})
        for job in range(7100, 7200)
        for step in range(20)
    }
    assert len(ports) == 2000
    assert master_port({"SLURM_JOB_ID": "1", "MASTER_PORT": "1234"}) == 1234


@pytest.mark.parametrize(
    "files",
    [{"cpu.max": "200000 100000"}, {"cpu/job/cpu.cfs_quota_us": "200000", "cpu/job/cpu.cfs_period_us": "100000"}],
)
def test_threads_follow_the_cgroup_quota(files):
    script("proc/self/cgroup", "1:cpu,cpuacct:/job/step\n0::/\n")
    assert cpus.cpu_quota(Path()) is None
    for name, text in files.items():
        script(f"sys/fs/cgroup/{name}", text)
    assert cpus.threads_per_rank(32, 2, cpus.cpu_quota(Path()), 2) == 1
    assert (
        cpus.threads_per_rank(32, 2, None, 2),
        cpus.threads_per_rank(8, 1, None, 4),
        cpus.threads_per_rank(2, 4, None, 4),
    ) == (16, 8, 1)


def test_the_instance_comes_from_dmi_and_efa_from_sysfs():
    script("sys/devices/virtual/dmi/id/sys_vendor", "Amazon EC2\n")
    script("sys/devices/virtual/dmi/id/product_name", "p5.48xlarge\n")
    for device, driver in (("rdmap1", "efa"), ("mlx5_0", "mlx5_core")):
        script(f"sys/class/infiniband/{device}/device/x", "").with_name("driver").symlink_to(f"../{driver}")
    Path("opt/sagemaker_cluster").mkdir(parents=True)
    machine = read_machine(Path())
    assert (machine.instance_type, machine.efa_devices, machine.marker_files) == (
        "p5.48xlarge",
        1,
        {"/opt/sagemaker_cluster"},
    )
