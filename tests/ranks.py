# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Ranks as real processes, forked from a server that has imported torch and seatrial. That saves seconds a rank."""

import atexit
import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from seatrial.base import claim
from tests.support import LIMIT, free_port, wait_for

_FORKS = multiprocessing.get_context("forkserver")
# Not the hub's libraries or MLflow, which read a rank's environment as they are imported, but what they build on.
# So `before` comes after these imports, and cannot replace a name that one of them has taken with `from`.
_FORKS.set_forkserver_preload(
    [
        "torch._dynamo",
        *(f"torch.distributed.{part}" for part in ("fsdp", "checkpoint.state_dict", "pipelining")),
        *(f"seatrial.{part}" for part in ("training.loop", "kit.images", "kit.llama", "kit.pipeline")),
        *("rich.console", "rich.table", "pandas", "pyarrow.parquet", "sklearn.metrics"),
        *("http.server", "psutil"),  # For tests.support, which each rank imports with this file.
    ]
)


def _rank(program, arguments, env, folder, log, before):
    gc.freeze()  # A collection would write to the server's objects, and so copy its memory.
    atexit.register(claim._close_all)  # Newer Pythons drop the server's handlers as they fork.
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = [str(program), *map(str, arguments)]
    try:
        exec(textwrap.dedent(before), {})
        runpy.run_path(str(program), run_name="__main__")
    except Exception as error:
        sys.last_value = error
        raise
    finally:
        atexit._run_exitfuncs()


class Job:
    """`program` is a script's path, or Python source. `before` is source that each rank runs first."""

    def __init__(self, size, program, *arguments, env=None, before="", absent=(), folders=None):
        descriptor, self._log = tempfile.mkstemp(".log", dir=Path.cwd())
        os.close(descriptor)
        if isinstance(program, str):
            source, program = program, Path(self._log).with_suffix(".py")
            program.write_text(textwrap.dedent(source))
        shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": free_port()}
        self.processes = []
        for rank in (rank for rank in range(size) if rank not in absent):
            own = (
                os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank} | ((env(rank) if callable(env) else env) or {})
            )
            own = {name: str(value) for name, value in own.items() if value is not None}
            folder = Path(folders[rank] if folders else ".").resolve()
            folder.mkdir(exist_ok=True)
            self.processes.append(
                _FORKS.Process(target=_rank, args=(program, arguments, own, folder, self._log, before), daemon=True)
            )
            self.processes[-1].start()

    @property
    def output(self):
        return Path(self._log).read_text()

    def await_output(self, text):
        wait_for(lambda: text in self.output or not any(process.is_alive() for process in self.processes), text)
        assert text in self.output
        return self

    def while_running(self, condition, what, pause=0.5):
        """`wait_for`, which gives up at once, and shows the output, if a rank has ended."""

        def holds():
            assert all(process.is_alive() for process in self.processes), self.output[-6000:]
            return condition()

        return wait_for(holds, what, pause=pause)

    def signal(self, number, rank=0):
        os.kill(self.processes[rank].pid, number)
        return self

    def finish(self, codes=0, seconds=LIMIT):
        """Waits, asserts the exit code of all ranks or a list of each one's, and returns the output.

        With None, the ranks may end in either verdict.
        """
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        found = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        if codes is None:
            codes = int(found[0] != 0)
        assert found == (codes if isinstance(codes, list) else [codes] * len(found)), f"{found}\n{self.output[-6000:]}"
        return self.output


def host_per_rank(rank):
    """For `env`, together with NAME_HOSTS: each rank acts as a host of its own."""
    return {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}


NAME_HOSTS = "import os, socket; socket.gethostname = lambda: 'wren' + os.environ['RANK']\n"
