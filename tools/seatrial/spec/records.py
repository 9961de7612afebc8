# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""TOML to typed records, with errors that name the file, the line and the cause."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from seatrial.base.errors import UsageError, suggestion
from seatrial.base.text import read_settings, within_parser_limits

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
DATA = Path(__file__).parent / "data"

Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
T = TypeVar("T")
_FORMS = {"versions": 'expected a version such as "550.54"'} | dict.fromkeys(
    ("waiver", "check", "device_model"), "it must have some text"
)


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


def load(path: Path, kind: type[T]) -> T:
    text = read_settings(path)
    with within_parser_limits(path):
        try:
            table = _with_choices_in_any_case(tomllib.loads(text), _choices(kind))
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"{path}: not valid TOML: {error}") from None
    if (version := table.pop("format", FORMAT)) != FORMAT:
        place = _place(path, text, ["format"])
        raise UsageError(f"{place}: format is {version!r}, and this seatrial reads format {FORMAT}")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise UsageError(_explain(str(error), path, text, kind)) from None


def _choices(kind: type) -> dict[str, list[str]]:
    return {
        name: [value for each in getattr(info, "types", [info]) for value in getattr(each, "values", ())]
        for name, info in _fields(msgspec.inspect.type_info(kind))
    }


def _with_choices_in_any_case(table: dict[str, Any], choices: dict[str, list[str]]) -> dict[str, Any]:
    for key, value in table.items():
        if isinstance(value, dict):
            _with_choices_in_any_case(value, choices)
        elif isinstance(value, str) and value.lower() in choices.get(key, ()):
            table[key] = value.lower()
    return table


def _explain(message: str, path: Path, text: str, kind: type) -> str:
    cause, _, where = message.partition(" - at ")
    keys = re.findall(r"\.(\w+)", where)
    if entry := re.match(r"`\$\.(\w+)\[(\d+)\]", where):  # Its keys are in the earlier tables of its array too.
        headings = list(re.finditer(rf"(?m)^[ \t]*\[\[ *{entry[1]} *\]\]", text))[int(entry[2]) :]
        start = headings[0].start() if headings else 0
        text = "\n" * text.count("\n", 0, start) + text[start:]
    if field := re.search(r"unknown field `(.*)`", cause):
        known = [name for name, _ in _fields(msgspec.inspect.type_info(kind))]
        return f"{_place(path, text, [*keys, field[1]])}: unknown key {field[1]!r}.{suggestion(field[1], known)}"
    if "matching regex" in cause:
        cause = _FORMS.get(keys[0], cause)
    if cause.startswith("Invalid enum value"):
        cause += f". Choose from: {', '.join(_choices(kind)[keys[-1]])}."
    return f"{_place(path, text, keys)}: {keys[-1] + ': ' if keys else ''}{cause}"


def _place(path: Path, text: str, keys: list[str]) -> str:
    for key in reversed(keys):
        if found := re.search(rf"""^[ \t\[]*([\w-]+\.)*["']?{re.escape(key)}["']?[ \t]*[=\].]""", text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            return f"{path}, line {line}"
    return str(path)


def _fields(info: Any) -> list[tuple[str, Any]]:
    """The name and type of every key, at any depth."""
    if isinstance(info, msgspec.inspect.StructType):
        return [pair for field in info.fields for pair in ((field.name, field.type), *_fields(field.type))]
    inner = [getattr(info, name, None) for name in ("value_type", "item_type")] + list(getattr(info, "types", ()))
    return [pair for each in inner if each is not None for pair in _fields(each)]


def find(name: str, choices: Mapping[str, T]) -> T | None:
    return next((value for key, value in choices.items() if key.lower() == name.lower()), None)
