# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The real hyperpodrun runs the 1B manifest's own command line on two hosts. The operator is a stand-in."""

import contextlib
import json
import re
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from tests.cluster.labs import HERE
from tests.manifests import pod_templates, substituted
from tests.support import CASES, FSDP, NOWHERE, ROOT, background, pinned_torch, result_of, rows_of, run, wait_for

MANIFEST = CASES / "FSDP/kubernetes/llama3_2_1b-fsdp-hpto.yaml"
SHRUNK = (
    "--vocab_size=256 --hidden_width=64 --num_layers=1 --num_heads=2 --num_key_value_heads=2 --intermediate_size=64"
    " --max_context_width=64"
)
OFFLINE = "--dataset=builtin --tokenizer=bytes --device=cpu --bf16=0 --lr=3e-3"
NODES = ("node1", "node2")
RUN = "runs/fsdp-llama3-2-1b"
ASK = (
    "import sys, urllib.request as u; print(u.urlopen(u.Request(sys.argv[1], sys.argv[2].encode() or None,"
    " {'Content-Type': 'application/json'})).read().decode())"
)


@pytest.fixture(scope="module")
def hpto_venv(scratch):
    venv = scratch / "hpto"
    run("make", f"VENV={venv}", "TORCH=hpto", f"{venv}/.torch", cwd=ROOT, timeout=1800)
    return venv


class Operator:
    def __init__(self, slurm, rules):
        self.slurm, self.rules, self.faults = slurm, rules, 0

    def ask(self, node, path, body=None):
        return self.slurm.lab(
            "exec",
            node,
            sys.executable,
            "-c",
            ASK,
            f"http://127.0.0.1:8080/{path}",
            "" if body is None else json.dumps(body),
            code=None,
        ).stdout

    def reach(self, state, nodes=NODES):
        def there():
            states = [json.loads(self.ask(node, "status") or "{}").get("status") for node in nodes]
            assert state == "faulted" or state == "ready" or "faulted" not in states
            return set(states) == {state}

        try:
            wait_for(there, state, pause=0.5)
        except AssertionError:
            print(*(Path(f"{node}.log").read_text()[-5000:] for node in NODES))
            raise

    def start(self):
        self.reach("ready")
        for rank, node in enumerate(NODES):
            job = {"rank": rank, "nnodes": 2, "faultCount": self.faults, "master_addr": "node1", "master_port": 29500}
            self.ask(node, "start", job | {"log_monitoring_configuration": self.rules})


@contextlib.contextmanager
def agents(slurm, venv, folders, *flags):
    text = substituted(MANIFEST)
    (container,) = next(pod_templates(text))["spec"]["containers"]
    env = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    del env["XDG_CACHE_HOME"]  # It is on the pod's volume.
    rules = list(yaml.safe_load_all(text))[-1]["spec"]["runPolicy"]["logMonitoringConfiguration"]
    operator = Operator(slurm, rules)
    with contextlib.ExitStack() as stack:
        processes = []
        for node, folder in zip(NODES, folders, strict=True):
            Path(folder).mkdir(exist_ok=True)
            paths = {
                "/opt/seatrial": str(venv),
                "/fsdp/train.py": str(FSDP),
                "/tmp/hyperpod": f"logs-{node}",
            }
            words = "\0".join(container["command"] + container["args"])
            for theirs, ours in paths.items():
                words = words.replace(theirs, ours)
            program, *rest = words.split("\0")
            line = (
                program,
                "--server-host=127.0.0.1",
                f"--rdzv-conf=resource_config_dir=config-{node}",
                *rest,
                *SHRUNK.split(),
                *OFFLINE.split(),
                *flags,
            )
            processes.append(
                stack.enter_context(
                    background(
                        HERE / "slurm-lab", "exec", node, *line, log=f"{node}.log", env=slurm.env | env, cwd=folder
                    )
                )
            )
            # The lab's hosts share one file system, where two agents that start at once race for a socket's path.
            operator.reach("ready", [node])
        yield operator, processes


def test_with_a_folder_per_host_it_completes_with_both_checkpoints(slurm, hpto_venv):
    with agents(slurm, hpto_venv, "ab") as (operator, _):
        operator.start()
        operator.reach("completed")
    result = result_of(f"a/{RUN}")
    assert result["verdict"] == "PASS" and result["versions"]["torch"].startswith(pinned_torch("hpto"))
    for folder, node in zip("ab", NODES, strict=True):
        assert [path.name for path in sorted(Path(folder, RUN, "checkpoints").iterdir())] == [
            "step-00000050",
            "step-00000100",
        ]
        (log,) = Path(folder).glob(f"logs-{node}/**/stdout.log")
        assert all(
            sum(bool(re.match(rule["logPattern"], line)) for line in log.read_text().splitlines()) == 100
            for rule in operator.rules
        )


def test_after_a_killed_worker_it_restarts_and_resumes(slurm, hpto_venv):
    with agents(slurm, hpto_venv, "aa", "--inject=slow:rank=0,step=51") as (operator, processes):
        operator.start()
        wait_for(lambda: Path("a", RUN, "checkpoints/step-00000050").exists(), "the first checkpoint")
        (worker,) = (
            each
            for each in psutil.Process(processes[1].pid).children(recursive=True)
            if each.cmdline()[2:3] == [str(FSDP)]
        )
        worker.kill()
        operator.reach("faulted", NODES[1:])
        for node in NODES:
            operator.ask(node, "stop", {})
        operator.faults += 1
        operator.start()
        operator.reach("completed")
    result = result_of(f"a/{RUN}")
    assert (result["verdict"], result["config"]["resumed_after_step"], len(rows_of(f"a/{RUN}"))) == ("PASS", 50, 100)


@pytest.mark.release
def test_the_whole_suite_passes_on_the_agents_torch(hpto_venv):
    env = {"TORCH_INDEX_URL": NOWHERE, "HF_ENDPOINT": None}
    assert " passed" in run("make", "test", f"VENV={hpto_venv}", "TORCH=hpto", cwd=ROOT, env=env, timeout=2000).stdout
