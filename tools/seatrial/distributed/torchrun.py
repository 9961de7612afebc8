# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""torchrun, as the launcher needs it: `torchrun.py [ADDRESS PORT] ARGUMENTS...`.

A job on one machine names the address of its store, and port 0 takes a free one. torchrun's own store would listen on
every interface, and asks nobody who they are.
"""

import sys
import uuid
from datetime import timedelta

from torch.distributed import TCPStore, run

from seatrial.base.errors import Failure
from seatrial.base.signals import catch_unless_ignored
from seatrial.base.status import print_failure
from seatrial.cluster import network
from seatrial.launch.keeper import PASSED_SIGNALS


def main(words: list[str]) -> int:
    # Slurm signals every process of a step. torchrun would die of it, or kill ranks that are saving after 30 s.
    catch_unless_ignored(PASSED_SIGNALS, lambda *_: None)
    quiet = "--signals-to-handle=SIGQUIT"
    if words[0].startswith("-"):
        run.main([quiet, *words])
        return 0
    return _on_one_machine(words[0], int(words[1]), [quiet, *words[2:]])


def _on_one_machine(address: str, port: int, arguments: list[str]) -> int:
    try:
        listener = network.listen(address, port)
    except OSError as error:
        print_failure(Failure(f"cannot listen on {address}:{port} ({error}). Change MASTER_ADDR or MASTER_PORT."))
        return 1
    address, port = listener.getsockname()[:2]
    # While this one lives, torchrun's store on the same port shares its server.
    _store = TCPStore(
        address, port, None, True, timedelta(minutes=1), multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main([f"--master-addr={address}", f"--master-port={port}", f"--rdzv-id={uuid.uuid4()}", *arguments])
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
