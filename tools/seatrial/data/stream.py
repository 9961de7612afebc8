# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A hub data set, streamed. Each data-parallel rank reads its own part."""

import itertools
import os
import random
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from seatrial.base.errors import Failure, UsageError, import_extra
from seatrial.data import hub
from seatrial.data.corpus import Pieces, document, text_column
from seatrial.data.token_file import Draw
from seatrial.data.tokenizer import Tokenizer, Tokens
from seatrial.distributed.runtime import cpu_group, from_rank_zero, is_set_up, world
from seatrial.protocol import Kind

Block = tuple[dict[str, Any], Tokens]
_BLOCK_DOCUMENTS = 256
_HELD_OUT_ONE_IN = 50


def open_stream(name: str, config: str | None) -> Any:
    datasets = import_extra("datasets", "hub")
    hub.require_reachable(name)
    if not os.isatty(2):
        datasets.disable_progress_bars()
    return hub.patiently(name, lambda: datasets.load_dataset(name, config, split="train", streaming=True))


def open_stream_together(name: str, config: str | None) -> Any:
    """A collective. Finding a data set's files takes many requests, so rank 0 does it for all."""
    if not is_set_up():
        return open_stream(name, config)
    import_extra("datasets", "hub")
    return from_rank_zero(open_stream(name, config) if world().rank == 0 else None)


def _part_of(stream: Any, rank: int, ranks: int, *, by_files: bool) -> Any:
    """Where the ranks do not divide the files, `datasets` has each rank read all and skip most."""
    split = import_extra("datasets.distributed", "hub").split_dataset_by_node
    if not by_files or stream.num_shards % ranks == 0 or stream.num_shards == 1:
        return split(stream, rank, ranks)
    shares = min(stream.num_shards, ranks)
    files, readers = stream.shard(shares, rank % shares, contiguous=False), len(range(rank % shares, ranks, shares))
    return split(files, rank // shares, readers) if readers > 1 else files


def stream_pieces(stream: Any, name: str) -> Pieces:
    for row in stream:
        yield from document(row[text_column(list(row), name)], name)


def _is_held_out(text: str) -> bool:
    # By content, so that a document is on the same side at every world size.
    return zlib.crc32(text.encode(errors="replace")) % _HELD_OUT_ONE_IN == 0


class StreamBatches:
    """A rank whose part runs out starts it again, so all ranks take the same number of steps.

    Documents are shuffled in blocks. The shuffle buffer of `datasets` is not used, since a resume loses it.
    """

    def __init__(self, stream: Any, name: str, tokenizer: Tokenizer, draw: Draw) -> None:
        self._passes = torch.tensor(0)
        self._comparing: dist.Work | None = None
        self._name, self._tokenizer, self._draw = name, tokenizer, draw
        # A place that release 0.1.0 saved lacks `by_files`, and holds only for its own way to split.
        self._part: Callable[[], Any] = lambda: _part_of(
            stream, draw.rank, draw.ranks, by_files="by_files" in self._place
        )
        self._reader = ThreadPoolExecutor(1, "data")
        self._validation: list[torch.Tensor] | None = None
        self._place: dict[str, Any] = {"seed": draw.seed, "passes": 0, "block": 0, "source": None, "by_files": True}
        """Where the block in hand begins."""
        self._tokens: Tokens = np.empty(0, np.uint32)
        self._offset = 0
        self._blocks: Iterator[Block] | None = None
        self._coming: Future[Block] | None = None

    @property
    def passes(self) -> int:
        """Whole passes of the rank that has made most, up to the latest batch."""
        if self._comparing:
            self._comparing.wait()
        return int(self._passes)

    def next(self) -> torch.Tensor:
        needed, parts = self._draw.share * (self._draw.context + 1), []
        while needed:
            if self._offset >= len(self._tokens):
                self._offset -= len(self._tokens)
                self._place, self._tokens = (self._coming or self._reader.submit(self._fetch)).result()
                self._coming = self._reader.submit(self._fetch)
            parts.append(self._tokens[self._offset : self._offset + needed])
            self._offset, needed = self._offset + len(parts[-1]), needed - len(parts[-1])
        self._passes = torch.tensor(max(self.passes, self._place["passes"]))
        if dist.is_initialized():
            self._comparing = dist.all_reduce(self._passes, dist.ReduceOp.MAX, cpu_group(), async_op=True)
        return torch.from_numpy(np.concatenate(parts).astype(np.int64)).view(self._draw.share, -1)

    def validation(self, batches: int, size: int) -> list[torch.Tensor]:
        if self._validation is None:
            per_batch = size * (self._draw.context + 1)
            tokens: Tokens = np.empty(0, np.uint32)
            for text in (text for text in stream_pieces(self._part(), self._name) if text and _is_held_out(text)):
                tokens = np.concatenate([tokens, self._tokenizer.encode([text, None])])
                if len(tokens) >= batches * per_batch:
                    break
            count = min(batches, len(tokens) // per_batch)
            self._validation = list(
                torch.from_numpy(tokens[: count * per_batch].astype(np.int64)).view(count, size, self._draw.context + 1)
            )
        return self._validation

    def position(self) -> dict[str, Any]:
        return self._place | {"stream": self._name, "offset": self._offset}

    def resume(self, positions: list[dict[str, Any]]) -> str | None:
        if len(positions) == self._draw.ranks and positions[0].get("stream") == self._name:
            self._place = positions[self._draw.rank]
            self._offset = self._place["offset"]
            return None
        return (
            "the stream's position was saved for other data or another number of ranks, so it starts again: some text"
            " repeats"
        )

    def _fetch(self) -> Block:
        self._blocks = self._blocks or self._read_blocks(self._place)
        try:
            return next(self._blocks)
        except Failure:
            raise
        except Exception as error:  # `datasets` has retried already, and raises many kinds.
            raise Failure(
                f"the stream of {self._name} broke: {error}. `seatrial prepare` fetches it ahead.", kind=Kind.DATA
            ) from None

    def _read_blocks(self, start: dict[str, Any]) -> Iterator[Block]:
        place = dict(start)
        while True:
            part, from_the_top, found = self._part(), place["source"] is None, False
            if not from_the_top:
                part.load_state_dict(place["source"])
            texts = (piece for piece in stream_pieces(part, self._name) if piece is not None)
            while block := list(itertools.islice(texts, _BLOCK_DOCUMENTS)):
                following = place | {"block": place["block"] + 1, "source": part.state_dict()}
                random.Random(f"{place['seed']} {place['passes']} {place['block']}").shuffle(block)
                pieces = [piece for text in block if not _is_held_out(text) for piece in (text, None)]
                found |= bool(pieces)
                yield place, self._tokenizer.encode(pieces)
                place = following
            if from_the_top and not found:
                raise UsageError(f"{self._name} has too few documents for {self._draw.ranks} data-parallel ranks")
            place = place | {"passes": place["passes"] + 1, "block": 0, "source": None}
