# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Visits other hosts over plain TCP, while serving their visits."""

import asyncio
import contextlib
import os

from seatrial.acceptance.checks.reach import Reach, Ring
from seatrial.cluster.open_files import allow_files_for
from seatrial.probes.bench import Bench

_LARGE = os.urandom(18_000)  # Two jumbo frames.
_SMALL = b"?"
_RETRY_SECONDS = 0.1


def measure(bench: Bench, request: Reach) -> dict[str, bool]:
    allow_files_for(len(request.contacts))
    return asyncio.run(_sweep(request, bench.world.host))


async def _sweep(request: Reach, own: str) -> dict[str, bool]:
    missed = dict.fromkeys(Ring(request.contacts, request.most_peers).peers_of(own), False)
    visitors = asyncio.Semaphore(0)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            for payload in (_SMALL, _LARGE):
                await reader.readexactly(len(payload))
                writer.write(_SMALL)
            await reader.read()
            visitors.release()

    async def visit(target: str) -> None:
        while target in missed:
            try:
                reader, writer = await asyncio.open_connection(*request.contacts[target])
                with contextlib.closing(writer):
                    for payload in (_SMALL, _LARGE):
                        writer.write(payload)
                        await reader.readexactly(len(_SMALL))
                        missed[target] = True
                del missed[target]
            except (OSError, EOFError):  # It may not be listening yet.
                await asyncio.sleep(_RETRY_SECONDS)

    server = await asyncio.start_server(serve, "0.0.0.0", request.contacts[own][1], backlog=4096)
    everything = asyncio.gather(*map(visit, missed), *(visitors.acquire() for _ in missed))
    with contextlib.closing(server), contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(everything, request.seconds)
    return missed
