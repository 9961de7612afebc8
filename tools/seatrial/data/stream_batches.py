# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Batches from a stream. It is split once, into a part for each data-parallel rank of the run's first start.

Each part fills its own rows of the global batch. At another number of ranks the parts stay, and a rank reads those
whose rows it needs. So a run goes on with the same batches at any size.
"""

import itertools
import random
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from seatrial.base.errors import UsageError
from seatrial.data.reading import Reading
from seatrial.data.stream import Stream
from seatrial.data.token_file import Draw, Position
from seatrial.data.tokenizer import Tokens
from seatrial.distributed.runtime import is_set_up, reduced

Block = tuple[Position, Tokens]
_BLOCK_DOCUMENTS = 256
_HELD_OUT_ONE_IN = 50


def _is_held_out(text: str) -> bool:
    # By content, so that a document is on the same side at every world size.
    return zlib.crc32(text.encode(errors="replace")) % _HELD_OUT_ONE_IN == 0


def _most_passes(own: int) -> int:
    return reduced(max, own, "passes")


class StreamBatches:
    def __init__(self, stream: Stream, reading: Reading, draw: Draw, saved: Sequence[Position] = ()) -> None:
        self._stream, self._reading, self._draw = stream, reading, draw
        places = saved or [{"seed": draw.seed, "passes": 0, "block": 0, "source": None, "by_files": True}] * draw.ranks
        if draw.global_batch < len(places):
            raise UsageError(f"this run streams in {len(places)} parts, so its global batch cannot be smaller")
        self._passes = 0
        self._comparing: Future[int] | None = None
        self._comparer = ThreadPoolExecutor(1, "passes")
        self._validation: list[torch.Tensor] | None = None
        self._by_files = "by_files" in places[0]
        bounds = [draw.global_batch * number // len(places) for number in range(len(places) + 1)]
        first, reader = draw.rank * draw.share, ThreadPoolExecutor(1, "data")
        numbers = [n for n in range(len(places)) if bounds[n] < first + draw.share and bounds[n + 1] > first]
        self._parts = {n: _Part(stream, reading, n, len(places), places[n], reader) for n in numbers}
        self._rows = {n: bounds[n + 1] - bounds[n] for n in numbers}
        self._skipped = first - bounds[numbers[0]]
        """Rows of the first part that are another rank's."""

    @property
    def passes(self) -> int:
        """Whole passes of the part that has made most, up to the latest batch."""
        return self._comparing.result() if self._comparing else self._passes

    def next(self) -> torch.Tensor:
        window = self._draw.context + 1
        tokens = np.concatenate([part.take(self._rows[number] * window) for number, part in self._parts.items()])
        self._passes = max(self.passes, *(part.place["passes"] for part in self._parts.values()))
        if is_set_up():
            self._comparing = self._comparer.submit(_most_passes, self._passes)
        rows = tokens.reshape(-1, window)[self._skipped : self._skipped + self._draw.share]
        return torch.from_numpy(rows.astype(np.int64))

    def validation(self, batches: int, size: int) -> list[torch.Tensor]:
        if self._validation is None:
            draw = self._draw
            per_batch = size * (draw.context + 1)
            tokens: Tokens = np.empty(0, np.uint32)
            part = self._stream.part(draw.rank, draw.ranks, by_files=self._by_files)
            for text in (text for text in self._stream.documents(part, self._reading) if text and _is_held_out(text)):
                tokens = np.concatenate([tokens, self._reading.tokenizer.encode([text, None])])
                if len(tokens) >= batches * per_batch:
                    break
            count = min(batches, len(tokens) // per_batch)
            self._validation = list(
                torch.from_numpy(tokens[: count * per_batch].astype(np.int64)).view(count, size, draw.context + 1)
            )
        return self._validation

    def positions(self) -> dict[int, Position]:
        """Of the parts that this rank reads, by their numbers."""
        source = {"stream": self._stream.name, "revision": self._stream.revision}
        return {number: part.place | source | {"offset": part.offset} for number, part in self._parts.items()}


class _Part:
    """One that runs out starts again, so all ranks take the same number of steps.

    Documents are shuffled in blocks. The shuffle buffer of `datasets` is not used, since a resume loses it.
    """

    def __init__(
        self, stream: Stream, reading: Reading, number: int, parts: int, place: Position, reader: ThreadPoolExecutor
    ) -> None:
        self._stream, self._reading, self._number, self._parts, self._reader = stream, reading, number, parts, reader
        self.place = place
        """Where the block in hand begins."""
        self.offset: int = place.get("offset", 0)
        self._tokens: Tokens = np.empty(0, np.uint32)
        self._blocks = self._read_blocks(place)
        self._coming: Future[Block] | None = None

    def take(self, needed: int) -> Tokens:
        taken = []
        while needed:
            if self.offset >= len(self._tokens):
                self.offset -= len(self._tokens)
                self.place, self._tokens = (self._coming or self._fetch()).result()
                self._coming = self._fetch()
            taken.append(self._tokens[self.offset : self.offset + needed])
            self.offset, needed = self.offset + len(taken[-1]), needed - len(taken[-1])
        return np.concatenate(taken)

    def _fetch(self) -> Future[Block]:
        return self._reader.submit(self._blocks.__next__)

    def _read_blocks(self, place: Position) -> Iterator[Block]:
        while True:
            # A place that release 0.1.0 saved lacks `by_files`, and holds only for its own way to split.
            part = self._stream.part(self._number, self._parts, by_files="by_files" in place)
            from_the_top, found = place["source"] is None, False
            if not from_the_top:
                part.load_state_dict(place["source"])
            texts = self._stream.documents(part, self._reading)
            while block := list(itertools.islice(texts, _BLOCK_DOCUMENTS)):
                following = place | {"block": place["block"] + 1, "source": part.state_dict()}
                random.Random(f"{place['seed']} {place['passes']} {place['block']}").shuffle(block)
                pieces = [piece for text in block if not _is_held_out(text) for piece in (text, None)]
                found |= bool(pieces)
                yield place, self._reading.tokenizer.encode(pieces)
                place = following
            if from_the_top and not found:
                raise UsageError(f"{self._stream.name} has too few documents for {self._parts} data-parallel ranks")
            place = place | {"passes": place["passes"] + 1, "block": 0, "source": None}
