# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A row of a table as one document: its text, its chat, or its prompt and completion."""

import json
from collections.abc import Iterable
from typing import Any

from seatrial.base.console import some
from seatrial.base.errors import UsageError
from seatrial.data.chat import ChatTemplate
from seatrial.data.tokenizer import Exchange, Spans
from seatrial.data.turns import read_turns

Row = dict[str, Any]
_CHATS = ("messages", "conversations", "conversation")
_PAIR = ("prompt", "completion")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")


def columns_to_read(names: list[str], place: str) -> list[str]:
    plain = set(map(_plain, names))
    if not (plain & set(_CHATS) or plain >= set(_PAIR)):
        return [text_column(names, place)]
    return [name for name in names if _plain(name) in ("text", "tools", "system", *_PAIR, *_CHATS, *_MEDIA)]


def document(row: Row, template: ChatTemplate, place: str, *, answers_only: bool = False) -> str:
    fields = {_plain(name): value for name, value in row.items()}
    chats, text = [fields[name] for name in _CHATS if fields.get(name)], fields.get("text")
    is_pair = not chats and all(fields.get(name) is not None for name in _PAIR)
    if "text" not in fields and not is_pair:  # Then an empty chat is a bad chat.
        chats += [fields[name] for name in _CHATS if name in fields]
    if answers_only and not (chats or is_pair):
        raise UsageError(f'{place}: --assistant_only_loss needs "messages", or "prompt" and "completion"')
    if not (chats or is_pair) or (isinstance(text, str) and text.strip() and not answers_only):
        return text_of(row, place)
    if media := next((name for name in _MEDIA if fields.get(name)), None):
        raise UsageError(f'{place}: this chat has "{media}", and only text can be trained on')

    prompt, completion = (fields.get(name) for name in _PAIR) if is_pair else ([], _unquoted(chats[0]))
    if isinstance(prompt, str) and isinstance(completion, str):
        found = Exchange(prompt + completion)
        answers: Spans = [(len(prompt), len(found))] if completion else []
    else:
        if is_pair and not (isinstance(prompt, list) and isinstance(completion, list)):
            raise UsageError(f'{place}: "prompt" and "completion" must both be strings, or both be lists of messages')
        turns = read_turns([*prompt, *completion] if is_pair else completion, fields.get("system"), place)  # type: ignore[misc]
        tools = _unquoted(fields.get("tools")) or None
        found = template.render(turns, tools, place)
        first = len(turns) - len(completion) if is_pair else 0  # type: ignore[arg-type]
        answers = template.answers_in(found, turns, first, tools, place) if answers_only else []
    if answers_only and not answers:
        raise UsageError(f"{place}: it has no answer, so --assistant_only_loss would learn nothing from it")
    found.answers = answers if answers_only else None
    return found


def text_of(row: Row, place: str) -> str:
    value = row[text_column(row, place)]
    if not isinstance(value, str):
        kind = "a number" if type(value) in (int, float) else type(value).__name__
        raise UsageError(f'{place}: "text" must be a string, and is {kind}')
    return value


def text_column(names: Iterable[str], place: str) -> str:
    """The column called text, in any letter case."""
    found = "text" if "text" in names else next((name for name in names if _plain(name) == "text"), None)
    if found is None:
        raise UsageError(
            f'{place}: expected a "text" field, found {some(names) or "none"}. Chats go in "messages", and pairs in'
            ' "prompt" and "completion".'
        )
    return found


def without_padding(row: Row) -> Row:
    """Arrow gives each record in a column the fields of all, and a template would print a tool's as null."""

    def bare(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: bare(item) for key, item in value.items() if item is not None}
        return list(map(bare, value)) if isinstance(value, list) else value

    return {name: bare(value) for name, value in row.items()}


def _plain(name: str) -> str:
    return name.strip().lower()


def _unquoted(value: object) -> object:
    """A table often holds a list as a string of JSON. Any other string is left for its reader to refuse."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
