# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What an export keeps of the model and the tokenizer that its run began with."""

from dataclasses import dataclass, field
from pathlib import Path

from seatrial.base.errors import Failure
from seatrial.data import hub
from seatrial.data.tokenizer import Tokenizer
from seatrial.protocol import Kind

_OF_THE_MODEL = ("config.json", "generation_config.json")
_OF_THE_TOKENIZER = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("tokenizer.model", "vocab.json", "merges.txt"),
)


@dataclass
class Origin:
    files: dict[str, Path] = field(default_factory=dict)
    out_of_reach: list[str] = field(default_factory=list)
    """Files that are not cached, on a host that cannot ask the hub whether they exist."""


def find_origin(model: str | None, tokenizer: Tokenizer) -> Origin:
    origin = Origin()
    for source, names in (model, _OF_THE_MODEL), (tokenizer.home, _OF_THE_TOKENIZER):
        for name in names:
            try:
                if source and (path := hub.optional_file_of(source, name)):
                    origin.files[name] = path
            except Failure as failure:
                if failure.kind is not Kind.OFFLINE:
                    raise
                origin.out_of_reach.append(name)
    return origin
