# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Parts of files from one rank's disk to another's, over gloo."""

import collections
import itertools
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from seatrial.base.errors import Failure, describe_os_error
from seatrial.base.files import write_failure
from seatrial.distributed.device import CPU
from seatrial.distributed.runtime import dealt, tree, watchdog, world
from seatrial.distributed.tree import tag_of
from seatrial.protocol import Kind

PIECE_BYTES = 16 << 20
_CHECKSUM_BYTES = 4
_TAG = tag_of("pieces")


class Span(NamedTuple):
    holder: int
    """The rank that has the file."""
    path: Path
    start: int
    end: int


SpansByRank = dict[int, list[Span]]


def fetch(spans: Collection[Span], folder: Path) -> None:
    """A collective. Each span lands at its own offset in a file of the same name in `folder`, with holes between."""
    rank, size = world().rank, world().size
    own = _by_holder(_joined(spans))
    to_serve = dealt(_by_taker, own)
    shifts = {(taker - rank) % size for taker in to_serve} | {(rank - giver) % size for giver in own}
    try:
        # In each round every rank serves one and is served by one, so that none waits in a circle.
        for shift in sorted(shifts - {0}):
            taker, giver = (rank + shift) % size, (rank - shift) % size
            for given, taken in itertools.zip_longest(_pieces(to_serve[taker]), _pieces(own[giver])):
                sending = tree().gloo.send([_read(given)], taker, _TAG) if given else None
                if taken:
                    _receive(taken, folder / taken.path.name)
                if sending:
                    sending.wait()
    except Failure as failure:  # The others are waiting for this rank's pieces.
        raise watchdog().share(failure) from None


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and joined[-1][:2] == span[:2] and span.start <= joined[-1].end:
            joined[-1] = joined[-1]._replace(end=max(span.end, joined[-1].end))
        else:
            joined.append(span)
    return joined


def _by_holder(spans: list[Span]) -> SpansByRank:
    by_holder: SpansByRank = collections.defaultdict(list)
    for span in spans:
        by_holder[span.holder].append(span)
    return by_holder


def _by_taker(wanted: list[SpansByRank]) -> list[SpansByRank]:
    """From what each rank wants of whom, to what each must give to whom."""
    owed: list[SpansByRank] = [collections.defaultdict(list) for _ in wanted]
    for taker, by_holder in enumerate(wanted):
        for holder, spans in by_holder.items():
            owed[holder][taker] = spans
    return owed


def _pieces(spans: list[Span]) -> Iterator[Span]:
    for span in spans:
        for start in range(span.start, span.end, PIECE_BYTES):
            yield span._replace(start=start, end=min(start + PIECE_BYTES, span.end))


def _read(piece: Span) -> torch.Tensor:
    """With its checksum at the end."""
    data = bytearray(piece.end - piece.start)
    try:
        with piece.path.open("rb") as stream:
            stream.seek(piece.start)
            if stream.readinto(data) < len(data):
                raise OSError("it is cut short")
    except OSError as error:
        message = f"{world().name(piece.holder)} cannot read {piece.path}: {describe_os_error(error)}"
        raise Failure(message, kind=Kind.STORAGE, hosts=[world().host]) from None
    data += _checksum(data)
    return torch.frombuffer(data, dtype=torch.uint8)


def _receive(piece: Span, path: Path) -> None:
    buffer = torch.empty(piece.end - piece.start + _CHECKSUM_BYTES, dtype=torch.uint8, device=CPU)
    tree().gloo.recv([buffer], piece.holder, _TAG).wait()
    whole = buffer.numpy().data
    data = whole[:-_CHECKSUM_BYTES]
    if _checksum(data) != bytes(whole[-_CHECKSUM_BYTES:]):
        ends = " to ".join(map(world().name, (piece.holder, world().rank)))
        raise Failure(f"{piece.path} changed on its way from {ends}", kind=Kind.STORAGE)
    try:
        path.touch()
        with path.open("r+b") as stream:
            stream.seek(piece.start)
            stream.write(data)
    except OSError as error:
        raise write_failure(path, error) from None


def _checksum(data: bytearray | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "big")
