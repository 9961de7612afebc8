# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Times a folder's large reads and writes, its small reads and its small files. No data comes from the page cache."""

import collections
import contextlib
import errno
import itertools
import mmap
import os
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from seatrial.acceptance.checks.storage import BLOCK, SMALL, STREAMS, Access, Accessed
from seatrial.base.errors import Failure
from seatrial.probes.bench import Bench
from seatrial.probes.sentry import afterwards

_WINDOWS = 5
_WORDS_IN_A_PAGE = SMALL // 8
_NO_FAULT_OF_THE_HOST = {
    errno.EINVAL: "it does not take direct I/O, without which only the cache would be measured",
    errno.ENOSPC: "it is full",
    errno.EDQUOT: "its quota is used up",
}


class _Stream:
    """One file, which has no name from the start, so that its room comes back however this process ends."""

    def __init__(self, path: str, most_blocks: int, stack: contextlib.ExitStack) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_DIRECT, 0o600)
        stack.callback(os.close, self._file)
        os.unlink(path)
        self._most_blocks, self.blocks, self.wrong = most_blocks, 0, 0
        # Direct I/O needs memory that starts at a page.
        self._out, self._in = mmap.mmap(-1, BLOCK), mmap.mmap(-1, BLOCK)
        self._out.write(os.urandom(BLOCK))
        self._words = torch.frombuffer(self._out, dtype=torch.int64)

    def write(self, number: int) -> None:
        block = number % self._most_blocks
        self._stamp(block)
        if os.pwrite(self._file, self._out, block * BLOCK) < BLOCK:
            raise OSError(errno.ENOSPC, "a write was cut short")
        self.blocks = max(self.blocks, block + 1)

    def flush(self) -> None:
        os.fsync(self._file)

    def read(self, number: int) -> None:
        self.wrong += os.preadv(self._file, [self._in], number % self.blocks * BLOCK) < BLOCK

    def verify(self, number: int) -> None:
        self.read(number)
        self._stamp(number % self.blocks)
        self.wrong += not torch.equal(torch.frombuffer(self._in, dtype=torch.int64), self._words)

    def read_a_page(self) -> None:
        page = random.randrange(self.blocks * BLOCK // SMALL)
        os.preadv(self._file, [memoryview(self._in)[:SMALL]], page * SMALL)

    def _stamp(self, block: int) -> None:
        """No two pages are alike, so that the storage can neither compress nor share them."""
        self._words[::_WORDS_IN_A_PAGE] = block


def measure(bench: Bench, request: Access) -> Accessed:
    try:
        with contextlib.ExitStack() as stack:
            home = tempfile.mkdtemp(prefix=".seatrial-storage-", dir=request.folder)
            stack.enter_context(afterwards('rm -rf -- "$0"', home))
            # All hosts may share it, and together they leave half of what is free.
            room = min(request.size, shutil.disk_usage(home).free // (2 * request.hosts)) - SMALL
            if (blocks := room // BLOCK // STREAMS) < 1:
                raise OSError(errno.ENOSPC, "too little is free")
            return _access(home, [_Stream(f"{home}/{each}", blocks, stack) for each in range(STREAMS)], request.seconds)
    except OSError as error:
        if error.errno in _NO_FAULT_OF_THE_HOST:
            return Accessed(refusal=_NO_FAULT_OF_THE_HOST[error.errno])
        raise Failure(f"cannot use {request.folder}: {error.strerror}") from None


def _access(home: str, streams: list[_Stream], seconds: float) -> Accessed:
    def small_file(number: int) -> None:
        with open(path := f"{home}/small-{number}", "xb", buffering=0) as file:
            file.write(bytes(SMALL))
            os.fsync(file.fileno())
        os.stat(path)
        os.unlink(path)

    writes = _rates([each.write for each in streams], 0.3 * seconds, [each.flush for each in streams])
    reads = _rates([each.read for each in streams], 0.3 * seconds)
    _rates([each.verify for each in streams], 0.1 * seconds)  # Apart, since comparing would slow the reads.
    return Accessed(
        [BLOCK / 1e9 * rate for rate in writes],
        [BLOCK / 1e9 * rate for rate in reads],
        _rates([lambda number: streams[number % STREAMS].read_a_page()], 0.15 * seconds),
        _rates([small_file], 0.15 * seconds),
        sum(each.wrong for each in streams),
    )


def _rates(
    works: list[Callable[[int], None]], seconds: float, flushes: Sequence[Callable[[], None]] = ()
) -> list[float]:
    """Calls a second in each window, with a thread for each of `works`. The time to flush counts against all."""
    began = time.perf_counter()

    def repeat(work: Callable[[int], None]) -> list[float]:
        ends: list[float] = []
        while not ends or ends[-1] < seconds:
            work(len(ends))
            ends.append(time.perf_counter() - began)
        return ends

    with ThreadPoolExecutor(len(works)) as pool:
        ends = list(itertools.chain(*pool.map(repeat, works)))
        list(pool.map(lambda flush: flush(), flushes))
    took, last = time.perf_counter() - began, max(ends)
    counts = collections.Counter(min(int(_WINDOWS * end / last), _WINDOWS - 1) for end in ends)
    return [counts[window] * _WINDOWS / took for window in range(_WINDOWS)]
