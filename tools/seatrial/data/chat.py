# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Chats as text, through the tokenizer's own template."""

import functools
import hashlib
from typing import Any

from seatrial.base.errors import Failure, UsageError, import_extra
from seatrial.data import hub
from seatrial.data.tokenizer import Tokenizer
from seatrial.protocol import Kind

_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._name = tokenizer.name
        if tokenizer.file is None:
            raise self._lacking()
        self._folder = tokenizer.file.parent
        for name in _FILES if tokenizer.home else ():
            try:
                hub.optional_file_of(tokenizer.home or "", name)
            except Failure as failure:  # Offline, a file that the hub never had looks like one that was not fetched.
                if failure.kind is not Kind.OFFLINE or name == _FILES[0]:
                    raise
        contents = [path.read_bytes() for name in _FILES if (path := self._folder / name).exists()]
        self.fingerprint = hashlib.sha256(b"\0".join(contents)).hexdigest()

    def render(self, row: dict[str, Any], place: str) -> str:
        turns, tokenizer = row["messages"], self._loaded
        if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) and "role" in turn for turn in turns)):
            raise UsageError(f'{place}: "messages" must be a list such as [{{"role": "user", "content": "..."}}]')
        if any(turn.get("content") is None and "tool_calls" not in turn for turn in turns):
            raise UsageError(f'{place}: a message has no "content"')
        try:
            return str(tokenizer.apply_chat_template(turns, tools=row.get("tools"), tokenize=False))
        except Exception as error:  # A template is a program, and raises what it likes.
            raise UsageError(f"{place}: the chat template of {self._name} refuses it: {error}") from None

    @functools.cached_property
    def _loaded(self) -> Any:
        """Only for tokenising, since the library takes seconds to import."""
        library = import_extra("transformers", "hub")
        try:
            tokenizer = library.PreTrainedTokenizerFast.from_pretrained(self._folder)
        except (OSError, ValueError) as error:
            raise UsageError(f"the tokenizer's files in {self._folder} do not load: {error}") from None
        if not tokenizer.chat_template:
            raise self._lacking()
        return tokenizer

    def _lacking(self) -> UsageError:
        return UsageError(
            f'--dataset has "messages", and --tokenizer {self._name} has no chat template. Name the folder or hub name'
            " of a chat model."
        )
