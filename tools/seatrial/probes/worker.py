# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""An agent's worker: joins one process group, and runs the probes that are assigned to it."""

import importlib
import logging
import os
import socket
import threading
import typing
from pathlib import Path
from typing import NoReturn

import msgspec
import torch

from seatrial.acceptance.agents import messages
from seatrial.acceptance.measurements import raw
from seatrial.base.errors import Failure
from seatrial.cluster.nccl import nccl_settings
from seatrial.cluster.ranks import detect_ranks
from seatrial.distributed import runtime
from seatrial.distributed.device import CPU
from seatrial.distributed.failures import as_failure, first_failure
from seatrial.distributed.faults import Injector
from seatrial.launch.keeper import die_with_parent
from seatrial.launch.link import Link
from seatrial.probes.bench import Bench
from seatrial.probes.nccl_log import NcclLog
from seatrial.protocol import JobContext, variable
from seatrial.spec.fault import Fault

# By itself, NCCL may give a lone send two channels, and all sockets one thread (src/graph/paths.cc, net_socket.cc).
_TO_FILL_A_NIC = {"NCCL_NCHANNELS_PER_NET_PEER": "8", "NCCL_MIN_P2P_NCHANNELS": "8", "NCCL_SOCKET_NTHREADS": "2"}

# It advises on the speed of gathering a gradient, which only the comparisons do.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


class Worker:
    def __init__(self, agent: Link[messages.Assignment], group: messages.Group) -> None:
        self._agent, self._group, self._number, self._ending = agent, group, 0, threading.Lock()
        self._nccl_log = NcclLog(Path(group.folder, "nccl", f"{group.host}-{detect_ranks(os.environ).local_rank}.log"))

    def run(self) -> NoReturn:
        assignment = self._next_assignment()
        try:
            self._join()
            self._agent.send(messages.Joined(assignment.number))
            while True:
                self._measure(assignment)
                with runtime.watchdog().busy():
                    assignment = self._next_assignment()
        except Exception as error:
            self._fail(first_failure(error) if runtime.is_set_up() else as_failure(error))

    def _join(self) -> None:
        env, ranks, group = os.environ, detect_ranks(os.environ), self._group
        for name in [name for name in env if name.startswith("TORCHELASTIC_") or name == variable("status_file")]:
            del env[name]
        env.update(ranks.variables(), RANK=str(group.rank), WORLD_SIZE=str(group.size))
        env.update(JobContext(run_id=f"group-{group.number}", host=group.host).encode())
        env.update(MASTER_ADDR=group.address, MASTER_PORT=str(group.port))
        if env.pop("CCL_KVS_MODE", None) or env.get("CCL_ATL_TRANSPORT") == "mpi":
            # MPI can start only once for each launch, and with all of its ranks. Groups here come and go.
            env.update(CCL_PROCESS_LAUNCHER="torchrun", CCL_ATL_TRANSPORT="ofi")
        if group.through_nics:
            env.update(_TO_FILL_A_NIC | nccl_settings(), NCCL_MNNVL_ENABLE="0")
        env.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # With it, cuBLAS promises to repeat bit for bit.
        # Some images turn TF32 on, which no comparison allows for.
        env["NVIDIA_TF32_OVERRIDE"] = "0"
        torch.set_float32_matmul_precision("highest")
        runtime.join_job(group.device, group.timeout, may_idle_gpus=True)
        runtime.watchdog().on_failure, runtime.watchdog().folder = self._fail, Path(group.folder)
        if runtime.world().device != CPU:
            self._nccl_log.make_room()

    def _measure(self, assignment: messages.Assignment) -> None:
        world = runtime.world()
        measure = importlib.import_module(f"seatrial.probes.{assignment.probe}").measure
        request = msgspec.json.decode(assignment.request, type=typing.get_type_hints(measure)["request"])
        faults = Injector(Fault(assignment.fault, world.rank, 1) if assignment.fault else None, world)
        if world.size > 1:
            runtime.barrier()
        faults.arm(1)
        reading = measure(Bench(world, faults, self._nccl_log, assignment.block), request)
        self._agent.send(messages.Done(assignment.number, raw(reading)))

    def _next_assignment(self) -> messages.Assignment:
        if (assignment := self._agent.await_message()) is None:
            os._exit(0)
        self._number = assignment.number
        return assignment

    def _fail(self, failure: Failure) -> NoReturn:
        """On the main thread or the watchdog's. The group's store may be here, so it stays until it is ended."""
        self._ending.acquire()
        if runtime.is_set_up():
            runtime.watchdog().keep_evidence(failure)
        if warnings := self._nccl_log.last_warnings():
            cause, newline, rest = failure.message.partition("\n")
            failure.message = f"{cause} NCCL on {self._group.host} warned: {warnings}{newline}{rest}"
        self._agent.send(messages.Done(self._number, failure=failure.event(), exit_code=failure.exit_code))
        threading.Event().wait()
        raise AssertionError("the wait has no end")


def work(connection: socket.socket, group: messages.Group) -> NoReturn:
    die_with_parent()
    Worker(Link(connection, messages.Assignment), group).run()
