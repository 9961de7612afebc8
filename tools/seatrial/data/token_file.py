# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A corpus tokenised once into a file, and batches drawn from it in an order that no layout changes."""

import hashlib
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from seatrial.base.console import progress
from seatrial.base.errors import UsageError
from seatrial.base.files import atomic_writer, cache_dir, exclusive
from seatrial.data.corpus import Pieces
from seatrial.data.tokenizer import Tokenizer, Tokens

TOKEN_BYTES = 4
HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 8192
_GROUP_CHARACTERS = 1 << 20
_FORMAT = 1


@dataclass(frozen=True)
class Draw:
    """Which samples of each global batch are this rank's."""

    context: int
    global_batch: int
    rank: int
    ranks: int
    seed: int

    @property
    def share(self) -> int:
        return self.global_batch // self.ranks


def cache_path(tokenizer: Tokenizer, *source: object) -> Path:
    key = hashlib.sha256(repr((_FORMAT, tokenizer.fingerprint, source)).encode()).hexdigest()[:32]
    return cache_dir() / "tokens" / f"{key}.u32"


def token_groups(pieces: Pieces, tokenizer: Tokenizer) -> Iterator[Tokens]:
    group: list[str | None] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += len(piece or " ")
        if size >= _GROUP_CHARACTERS:
            yield tokenizer.encode(group)
            group, size = [], 0
    yield tokenizer.encode(group)


def write_tokens(path: Path, pieces: Pieces, tokenizer: Tokenizer, enough: float = math.inf) -> None:
    with atomic_writer(path) as stream, progress("tokens prepared", None if enough == math.inf else enough) as advance:
        for tokens in token_groups(pieces, tokenizer):
            stream.write(tokens.tobytes())
            advance(len(tokens))
            if stream.tell() >= enough * TOKEN_BYTES:
                break


def cached_tokens(path: Path, pieces: Pieces, tokenizer: Tokenizer) -> BinaryIO:
    if not path.exists():
        with exclusive(path):
            if not path.exists():
                write_tokens(path, pieces, tokenizer)
    return path.open("rb")


def shuffled(index: int, count: int, key: str) -> int:
    """Position `index` of a permutation of `count`, with no table in memory: a Feistel network."""
    bits = max(1, ((count - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for round_number in range(4):
            mixed = hashlib.blake2b(f"{key} {round_number} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(mixed, "big") % (1 << bits)
        index = left << bits | right
        if index < count:
            return index


class FileBatches:
    """Each pass is shuffled anew, and drops its last, incomplete global batch. The file's end is held out."""

    def __init__(self, tokens: BinaryIO, name: str, draw: Draw) -> None:
        self.passes = 0
        """Whole passes before the latest batch."""
        self._tokens, self._draw, self._seed, self._done = tokens, draw, draw.seed, 0
        self._window = (draw.context + 1) * TOKEN_BYTES
        self._size = tokens.seek(0, io.SEEK_END)
        samples = self._size // self._window
        self._held_out = min(int(samples * HELD_OUT_SHARE), _MOST_HELD_OUT)
        self._samples = samples - self._held_out
        if self._samples < draw.global_batch:
            raise UsageError(
                f"{name} has {self._size // TOKEN_BYTES:,} tokens, which make {self._samples} training samples of"
                f" {draw.context + 1}: fewer than one global batch of {draw.global_batch}. Use more text, or a smaller"
                " context or batch."
            )
        tokens.seek(0)
        self._fingerprint = f"{self._size} {draw.context} {hashlib.sha256(tokens.read(1 << 20)).hexdigest()[:16]}"

    def next(self) -> torch.Tensor:
        draw = self._draw
        if self._done + draw.global_batch > self._samples:
            self.passes, self._done = self.passes + 1, 0
        first = self._done + draw.rank * draw.share
        self._done += draw.global_batch
        return self._read(
            [shuffled(first + n, self._samples, f"{self._seed} {self.passes}") for n in range(draw.share)]
        )

    def validation(self, batches: int, size: int) -> list[torch.Tensor]:
        draw = self._draw
        size = min(size, self._held_out // draw.ranks)
        count = min(batches, self._held_out // (size * draw.ranks)) if size else 0
        starts = (self._samples + (batch * draw.ranks + draw.rank) * size for batch in range(count))
        return [self._read(list(range(start, start + size))) for start in starts]

    def position(self) -> dict[str, Any]:
        return {"corpus": self._fingerprint, "seed": self._seed, "passes": self.passes, "done": self._done}

    def resume(self, positions: list[dict[str, Any]]) -> str | None:
        """`positions` has one entry for each data-parallel rank of the saved run. Returns a warning, if one is due."""
        saved = positions[0]
        if saved.get("corpus") != self._fingerprint:
            return "the text, tokenizer or context differs from the checkpoint's, so the data starts from its beginning"
        self._seed, self.passes, self._done = saved["seed"], saved["passes"], saved["done"]
        return None

    def _read(self, samples: list[int]) -> torch.Tensor:
        rows = []
        for sample in samples:
            self._tokens.seek(sample * self._window)
            rows.append(np.frombuffer(self._tokens.read(self._window), np.uint32))
        return torch.from_numpy(np.stack(rows).astype(np.int64))
