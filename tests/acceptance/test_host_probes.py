# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The probes of storage and of a site's commands, on this machine's own disk and with real programs."""

import multiprocessing
import os
from pathlib import Path

import psutil
import pytest

from seatrial.acceptance.checks.site import Run
from seatrial.acceptance.checks.storage import Access
from seatrial.base.errors import Failure
from seatrial.probes import site, storage
from seatrial.spec.contract import SiteCheck
from tests.support import has_ended, script, wait_for

SIZE = 16 << 20


def access(seconds=0.3, folder=".", hosts=1):
    return storage.measure(None, Access(folder, SIZE, seconds, hosts, 1, "turn"))


def test_storage_keeps_to_its_size_and_off_the_cache_and_notices_changed_data(monkeypatch):
    pwrite, ends, flags = os.pwrite, {}, set()

    def noting(file, data, offset):
        ends[file] = max(ends.get(file, 0), offset + len(data))
        flags.add(int(Path(f"/proc/self/fdinfo/{file}").read_text().split()[3], 8) & os.O_DIRECT)
        return pwrite(file, data, offset)

    monkeypatch.setattr(os, "pwrite", noting)
    found = access()
    assert not found.wrong and all(map(sum, (found.writes, found.reads, found.small_reads, found.small_files)))
    assert 0 < sum(ends.values()) <= SIZE and flags == {os.O_DIRECT} and not os.listdir()

    def flipping(file, data, offset):
        data[99] ^= 1
        written = pwrite(file, data, offset)
        data[99] ^= 1
        return written

    monkeypatch.setattr(os, "pwrite", flipping)
    assert access(0.05).wrong and "full" in access(hosts=10**9).refusal
    with pytest.raises(Failure, match="cannot use nowhere: No such file"):
        access(folder="nowhere")


def test_a_probe_that_is_killed_leaves_no_file_and_no_process():
    Path("disk").mkdir()
    command = Run(SiteCheck("long", "sleep 300 & echo $! >pid; wait"))
    fork = multiprocessing.get_context("fork")
    probes = [fork.Process(target=access, args=(300, "disk")), fork.Process(target=site.measure, args=(None, command))]
    for probe in probes:
        probe.start()
    try:
        child = int(wait_for(lambda: Path("pid").read_text()))
        wait_for(lambda: all(psutil.Process(probe.pid).num_threads() > 1 for probe in probes) and os.listdir("disk"))
        wait_for(lambda: len(psutil.Process(probes[1].pid).children()) == 2)
    finally:
        for probe in probes:
            probe.kill()
            probe.join()
    wait_for(lambda: has_ended(child) and not os.listdir("disk"), "the tidying up", 30)


def test_a_command_gives_its_exit_code_and_last_lines_without_secrets(monkeypatch):
    def ran(command, timeout=60):
        return site.measure(None, Run(SiteCheck("a", command, timeout)))

    script("data", "changed")
    script("sums", f"{'0' * 64}  data\n")
    failed = ran("sha256sum --check sums")
    assert failed.exit_code == 1 and "data: FAILED" in failed.last_lines
    assert ran("nonesuch").exit_code == 127 and ran("seq 1000000").last_lines == [*map(str, range(999_993, 1_000_001))]
    monkeypatch.setenv("SITE_TOKEN", "QQsecretQQ")
    assert ran(r"printf 'with QQsecretQQ \377\033[2J'").last_lines == ["with *** \ufffd [2J"]
    assert ran("sleep 300 & echo $! >pid; trap '' TERM; yes", 1).exit_code is None
    wait_for(lambda: has_ended(int(Path("pid").read_text())), "the end of its child", 30)
