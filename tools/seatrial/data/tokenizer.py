# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Text to token numbers: raw bytes, or a model's tokenizer. A document of any length takes little memory."""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from seatrial.base.errors import UsageError, import_extra
from seatrial.base.text import read_settings, read_table
from seatrial.data import tokenizer_files as files
from seatrial.data.marks import Marks, find_marks

Tokens = npt.NDArray[np.uint32]
_MAX_TOKENIZER_BYTES = 256 << 20
# The library takes over 100 bytes for each character that it has in hand.
_PART_CHARACTERS, _GROUP_CHARACTERS = 1 << 16, 1 << 20
_SEAM_CHARACTERS = 256


PROMPT_BIT = 1 << 31
"""Added to a token that is read, but not learnt."""
Spans = Sequence[tuple[int, int]]


class Exchange(str):
    """A prompt with its completion, or a chat. It is always a whole document."""

    answers: Spans | None = None
    """If only these stretches of characters are to be learnt."""


class Templated(Exchange):
    """A chat as its template wrote it. Whether it has a begin mark is the template's choice."""


class Part(NamedTuple):
    """A stretch of a document, and the marks that go around its tokens."""

    before: Sequence[int]
    text: str
    after: Sequence[int]
    repeated: int = 0
    """The first so many tokens are the previous part's last."""
    answers: Spans | None = None


def has_tokenizer(source: str) -> bool:
    """Whether a folder or hub model has a vocabulary, in any of the forms that `Tokenizer` loads."""
    return files.vocabulary_of(source) is not None


class Tokenizer:
    def __init__(self, name: str) -> None:
        self.name, self.size, self.fingerprint = name, 256, "bytes"
        self.file: Path | None = None
        """Its tokenizer.json."""
        self.home: str | None = None
        """The folder or hub model that it is part of."""
        self._source: str | None = None
        """Where the files that go with `file` are."""
        if name.lower() == "bytes":
            return
        self.file, made_from = Path(name).expanduser(), None
        if self.file.suffix.lower() == ".json" or self.file.is_file():
            self._source = str(self.file.absolute().parent) if self.file.name == files.MAIN else None
        else:
            self.home = self._source = name
            self.file = files.vocabulary_of(name)
            if self.file is None:
                raise UsageError(f"{name} has no tokenizer.json, tokenizer.model or vocab.json")
            if self.file.name != files.MAIN:
                folder, made_from = files.converted(name, self.file)
                self.file, self._source = folder / files.MAIN, str(folder)
        text = read_settings(self.file, _MAX_TOKENIZER_BYTES)
        library = import_extra("tokenizers", "hub")
        try:
            self._model = library.Tokenizer.from_str(text)
        except Exception as error:  # The library raises no narrower kind.
            raise UsageError(f"{self.file} is not a tokenizer.json: {error}") from None
        self._model.no_truncation()
        self._model.no_padding()
        self.size = max(self._model.get_vocab().values()) + 1
        self.fingerprint = made_from or hashlib.sha256(text.encode()).hexdigest()

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Its special tokens and options."""
        config, older = (read_table(self.beside(name)) for name in (files.CONFIG, "special_tokens_map.json"))
        return older | {key: value for key, value in config.items() if value is not None}

    @functools.cached_property
    def marks(self) -> Marks:
        if self.file is None:
            return Marks((), 0)
        return find_marks(self.name, self._model, self.settings, lambda: read_table(self.beside("config.json")))

    @property
    def begin(self) -> int | None:
        """The token before each document, if it has one."""
        return next(iter(self.marks.begin), None)

    @property
    def end(self) -> int:
        """The token after each document."""
        return self.marks.end

    def beside(self, name: str) -> Path | None:
        """Another of its files."""
        return files.file_beside(self._source, name) if self._source else None

    def require_fit(self, vocab_size: int) -> None:
        if self.size > vocab_size:
            raise UsageError(f"the tokenizer {self.name} has {self.size} tokens, more than --vocab_size {vocab_size}")

    def encode(self, pieces: Iterable[str | None]) -> Tokens:
        """All pieces in one array. None ends a document."""
        return np.concatenate(list(self.groups(pieces)))

    def groups(self, pieces: Iterable[str | None]) -> Iterator[Tokens]:
        """The tokens of `encode`, some at a time."""
        group, size = [], 0
        for part in self._parts(pieces):
            group.append(part)
            size += len(part.text) + 1
            if size >= _GROUP_CHARACTERS:
                yield self._tokens(group)
                group, size = [], 0
        yield self._tokens(group)

    def _parts(self, pieces: Iterable[str | None]) -> Iterator[Part]:
        """However a document comes in pieces, its parts give the tokens that it would give whole."""
        text, repeated, before, is_first = "", 0, self.marks.begin, True
        opening, closing = self._spelling(self.marks.begin), self._spelling([self.end])
        answers: Spans | None = None
        for piece in pieces:
            if piece is None:
                is_closed = closing and text.rstrip().endswith(closing)
                yield Part(before, text, () if is_closed else (self.end,), repeated, answers)
                text, repeated, before, is_first = "", 0, self.marks.begin, True
                continue
            if is_first and (isinstance(piece, Templated) or piece.startswith(opening)):
                before = ()
            text, start, is_first = text + piece, 0, False
            answers = piece.answers if isinstance(piece, Exchange) else None
            while answers is None and len(text) - start > 2 * _PART_CHARACTERS:
                lead, cut, count = self._seam(text, start + _PART_CHARACTERS)
                yield Part(before, text[start:cut], (), repeated)
                start, repeated, before = lead, count, ()
            text = text[start:]
        if not is_first:
            yield Part(before, text, (), repeated)

    def _seam(self, text: str, near: int) -> tuple[int, int, int]:
        """Where the next part begins, where this one ends between two tokens, and how many tokens they share.

        They overlap because many tokenizers treat the start of a text in a way of their own.
        """
        if self.file is None:
            return near, near, 0
        stretch = range(near, near + _SEAM_CHARACTERS)
        spaces = (found.start() for found in re.compile(r"(?<=\S)\s").finditer(text, near, near + 16 * len(stretch)))
        for cut in itertools.chain(itertools.islice(spaces, 16), stretch):
            lead = max(text.find(" ", cut - _SEAM_CHARACTERS, cut), cut - _SEAM_CHARACTERS)
            shared, onward = self._numbers([text[lead:cut], text[lead : cut + _SEAM_CHARACTERS]])
            if onward[: len(shared)] == shared:
                return lead, cut, len(shared)
        return near, near, 0  # No two tokens meet anywhere near, and so one of them is cut in two.

    def _spelling(self, marks: Sequence[int]) -> str:
        """Text that is ready for training may have its marks already."""
        return "".join(self._model.id_to_token(mark) or "" for mark in marks) if self.file else ""

    def _tokens(self, parts: list[Part]) -> Tokens:
        if any(part.answers is not None for part in parts):
            return np.concatenate(list(map(self._with_prompts_marked, parts)))
        if self.file is None:
            data = b"".join(part.text.encode(errors="replace") + bytes(part.after) for part in parts)
            return np.frombuffer(data, np.uint8).astype(np.uint32)
        tokens: list[int] = []
        for part, numbers in zip(parts, self._numbers([part.text for part in parts]), strict=True):
            tokens += (*part.before, *numbers[part.repeated :], *part.after)
        return np.array(tokens, np.uint32)

    def _with_prompts_marked(self, part: Part) -> Tokens:
        """The tokens are those of the whole text. One that reaches into an answer is learnt."""
        tokens = self._tokens([part._replace(answers=None)])
        if part.answers is None:
            return tokens
        if self.file is None:
            widths = [len(character.encode(errors="replace")) for character in part.text]
            ends = np.repeat(np.arange(1, len(widths) + 1), widths)
        else:
            encoded = self._model.encode(part.text.encode(errors="replace").decode(), add_special_tokens=False)
            ends = np.array([end for _, end in encoded.offsets])
        ends = np.concatenate([[0] * len(part.before), ends, [len(part.text)] * len(part.after)])
        is_answer = np.any([(start < ends) & (ends <= end) for start, end in part.answers], axis=0)
        return np.where(is_answer, tokens, tokens | np.uint32(PROMPT_BIT))

    def _numbers(self, texts: list[str]) -> list[list[int]]:
        texts = [text.encode(errors="replace").decode() for text in texts]
        try:
            return [each.ids for each in self._model.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # The library raises no narrower kind.
            raise UsageError(f"the tokenizer {self.name} cannot encode this text: {error}") from None
