# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
import json
from types import SimpleNamespace

import pytest
import tokenizers

from seatrial.base.errors import UsageError
from seatrial.data.text import open_batches
from seatrial.data.token_file import Draw
from seatrial.data.tokenizer import Tokenizer
from tests.support import script

WORDS = ["</s>", "?", "<turn>", "user", "assistant", "hello", "3"]
TEMPLATE = (
    "{% for turn in messages %}{{ raise_exception('no such role') if turn.role == 'ship' else '' }}"
    "<turn> {{ turn.role }} {{ turn.content }}{{ eos_token }}{% endfor %}"
)
CHAT = {"messages": [{"role": "user", "content": "hello"}, {"role": "assistant", "content": 3}]}


def tokenizer_with(template):
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model.add_special_tokens(["</s>", "<turn>"])
    script("model/tokenizer.json", model.to_str())
    script("model/tokenizer_config.json", json.dumps({"eos_token": "</s>", "chat_template": template}))
    return Tokenizer("./model")


def words_of(tokenizer, count):
    batches = open_batches(SimpleNamespace(dataset="./chats.jsonl"), tokenizer, Draw(count - 1, 1, 0, 1, 0))
    return " ".join(WORDS[token] for token in batches.next()[0])


def test_chats_go_through_the_template_and_a_new_template_is_not_served_from_the_cache():
    script("chats.jsonl", "\ufeff\r\n" + (json.dumps(CHAT) + "\r\n") * 5)
    assert words_of(tokenizer_with(TEMPLATE), 9) == "<turn> user hello </s> <turn> assistant 3 </s> </s>"
    assert words_of(tokenizer_with("{{ messages[0].content }}"), 2) == "hello </s>"


@pytest.mark.parametrize(
    ("rows", "template", "message"),
    [
        ([CHAT], None, "has no chat template"),
        ([CHAT], "bytes", "--tokenizer bytes has no chat template"),
        ([CHAT, {"messages": "hello"}], TEMPLATE, 'line 2: "messages" must be a list'),
        ([{"messages": [{"role": "user", "value": "hello"}]}], TEMPLATE, 'line 1: a message has no "content"'),
        ([{"messages": [{"role": "user", "content": None}]}], TEMPLATE, 'line 1: a message has no "content"'),
        ([CHAT, {"messages": [{"role": "ship", "content": ""}]}], TEMPLATE, "line 2: .* refuses it: no such role"),
        ([{"text": "hello"}, CHAT], TEMPLATE, "line 2: this is a chat"),
    ],
)
def test_a_bad_chat_is_refused_with_its_line(rows, template, message):
    script("chats.jsonl", "\n".join(map(json.dumps, rows)))
    with pytest.raises(UsageError, match=message):
        words_of(Tokenizer("bytes") if template == "bytes" else tokenizer_with(template), 2)
