# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""How a source becomes tokens."""

from pathlib import Path

from seatrial.base.errors import UsageError
from seatrial.data import corpus, folder, rows
from seatrial.data.chat import ChatTemplate
from seatrial.data.tokenizer import Tokenizer


class Reading:
    version = 3
    """Saved with each position. Raise it, and keep the old way, whenever the same source would give other tokens."""

    def __init__(self, tokenizer: Tokenizer, *, answers_only: bool = False, version: int | None = None) -> None:
        self.answers_only, self.version = answers_only, version or self.version
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, decodes_arguments=self.version >= 3)

    @property
    def key(self) -> tuple[object, ...]:
        """All that the tokens depend on, but for the source."""
        version = 3 if self.template.may_decode_arguments else 2  # So that other caches stay in use.
        key = version, self.tokenizer.fingerprint, self.tokenizer.marks, self.template.fingerprint
        return (*key, "answers only") if self.answers_only else key

    def files(self, name: str, config: str | None) -> list[Path]:
        files = folder.corpus_files(str(folder.part_named(name, config) or name))
        if self.answers_only and (plain := [each for each in files if not corpus.has_rows(each)]):
            raise UsageError(f"--assistant_only_loss needs chats or completions, and {plain[0]} is plain text")
        return files

    def document(self, row: rows.Row, place: str) -> str:
        return rows.document(row, self.template, place, answers_only=self.answers_only)
