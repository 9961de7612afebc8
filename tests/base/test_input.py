# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Files as people save them, flags as people type them, and secrets."""

import gzip
import json
import lzma
import os
from pathlib import Path

import pytest

from seatrial.base import text
from seatrial.base.errors import Failure, UsageError
from seatrial.base.files import atomic_writer, write_atomically
from seatrial.base.secrets import redact, redact_all
from seatrial.cli import main
from seatrial.cluster.hostfile import read_hostfile
from seatrial.data.corpus import file_pieces
from seatrial.results.result import read_result
from seatrial.spec.case import find_case
from seatrial.spec.preset import find_preset
from seatrial.spec.site import named_site
from tests.support import CASES, seatrial

SAVED = {
    "crlf": lambda body: body.replace("\n", "\r\n").encode(),
    "cr": lambda body: body.replace("\n", "\r").encode(),
    "mark": lambda body: body.encode("utf-8-sig"),
    "utf-16": lambda body: body.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda body: ("\ufeff" + body).encode("utf-16-be"),
    "utf-32": lambda body: body.encode("utf-32"),
    "no last newline": lambda body: body.rstrip("\n").encode(),
    "gzip": lambda body: gzip.compress(body.encode()),
    "utf-16 in xz": lambda body: lzma.compress(body.encode("utf-16")),
}
PRESET = (CASES / "FSDP/models/debug.toml").read_text()
RESULT = json.dumps(
    {"format": 1, "case": "é", "checks": [{"name": "a", "status": "PASS", "detail": "", "speeds": {"x": 2}}]}, indent=1
)
FORMATS = {
    "hosts": ("# café\nwren1 slots=4\n\nwren2:2\n", read_hostfile),
    "preset.toml": (PRESET, lambda path: find_preset(str(path))),
    "site.toml": (
        "[café]\n".replace("café", '"café"') + 'setup = ["module load x"]\n',
        lambda path: named_site(str(path)),
    ),
    "corpus.txt": ("naïve text\n\nmore\n", lambda path: list(file_pieces([path]))),
    "corpus.jsonl": ('{"text": "naïve"}\n\n{"Text": "b", "id": 2}\n', lambda path: list(file_pieces([path]))),
    "baseline.json": (RESULT + "\n", read_result),
}


@pytest.mark.parametrize("name", FORMATS)
def test_an_ordinary_file_reads_like_a_clean_one(name):
    (body, read), path = FORMATS[name], Path(name)
    path.write_bytes(body.encode())
    clean = read(path)
    for how, save in SAVED.items():
        path.write_bytes(save(body))
        assert read(path) == clean, how
    for data, cause in (
        (b"\n\ncaf\xe9\n", "line 3: byte 0xe9"),
        (body.encode("utf-16-le"), "line 1: has NUL"),
        (gzip.compress(body.encode())[:-9], "cut short"),
        (gzip.compress(body.encode())[:10] + b"\xff" * 50, "damaged"),
    ):
        path.write_bytes(data)
        with pytest.raises(UsageError, match=f"{name}.*{cause}"):
            read(path)


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        (
            "preset.toml",
            PRESET.replace("num_layers", "num_layer"),
            r"line 9: unknown key 'num_layer'. Did you mean num_layers\?",
        ),
        ("preset.toml", PRESET.replace("[run]", "[Run]"), r"line 15: unknown key 'Run'. Did you mean run\?"),
        ("preset.toml", PRESET.replace("num_heads = 4", "num_heads = 0"), "line 10: num_heads: Expected `int` >= 1"),
        ("preset.toml", PRESET.replace("format = 1", "format = 2"), "line 3: format is 2"),
        ("preset.toml", "a = = 1", "not valid TOML.*line 1"),
        ("site.toml", "[x]\nproxi = 'a'", r"line 2: unknown key 'proxi'. Did you mean proxy\?"),
        ("site.toml", "[x]\nvariables = {'A;rm' = 'b'}", "line 2: variables"),
        ("site.toml", "[x]\nscheduler = 'LSF'", "line 2: .*Choose from: kubernetes, pbs, slurm"),
        ("site.toml", "[x]\n[y]\n", "expected one table"),
        ("hosts", "a\nb c\n", "line 2: expected `host`"),
        ("hosts", "a slots=0\n", "line 1: expected `host`"),
        ("hosts", "-oProxyCommand=x\n", "line 1: expected `host`"),
        ("hosts", "n[1-999999999]\n", "line 1: .*limit of 100,000"),
        ("hosts", "# nothing\n", "names no host"),
        ("corpus.jsonl", '{"text": "a"}\n{"body": "b"}\n', 'line 2: expected a "text" field, found body'),
        ("corpus.jsonl", '{"text": null}\n', "line 1: .*must be a string"),
        ("corpus.jsonl", "[\n{}\n]\n", "line 1: not one JSON object"),
        ("baseline.json", '{"format": 2}', "its format is 2"),
        ("baseline.json", RESULT.replace('"x": 2', '"x": "2"'), "not a result.*speeds"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_with_its_line_and_cause(name, body, message):
    Path(name).write_text(body)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        FORMATS[name][1](Path(name))


def test_the_content_tells_the_compression_and_a_pipe_is_read_once():
    Path("unpacked.gz").write_text("wren1\n")
    assert text.read_settings(Path("unpacked.gz")) == "wren1\n"
    reading, writing = os.pipe()
    os.write(writing, gzip.compress(b"wren2"))
    os.close(writing)
    assert text.read_settings(Path(f"/dev/fd/{reading}")) == "wren2\n"
    os.close(reading)


def test_limits_are_refused_at_once(monkeypatch):
    with open("huge", "wb") as stream:
        stream.truncate(1 << 40)
    with pytest.raises(UsageError, match="limit of 16 MiB"):
        text.read_settings(Path("huge"))
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 10)
    Path("long").write_text("short\n" + "x" * 50)
    with pytest.raises(UsageError, match="line 2: longer than"):
        list(text.read_lines(Path("long")))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lanch x", "Did you mean launch?"),
        ("launch --node 2 x", "Did you mean --nodes?"),
        ("launch -n 0 x", "from 1 to 1024, got '0'"),
        ("launch -n -3 x", "from 1 to 1024"),
        ("launch --nodes 99999999999 x", "from 1 to 100000"),
        ("launch --nodes 2 x", "asked for 2 nodes, but the allocation has 1"),
        ("launch --spares 1 x", "needs that option too"),
        ("launch --hostfile missing x", "cannot read missing"),
        ("launch", "what should be launched"),
        ("run dpp", "Did you mean ddp?"),
        ("test --only colectives", "Did you mean collectives?"),
        ("test --timeout nan", "expected a number"),
        ("test --inject melt:rank=1", "KIND one of"),
        ("image --variant gpu", "Choose from: cpu, cuda, hpto"),
        ("report .", "not a run's folder"),
    ],
)
def test_bad_usage_exits_2_with_the_way_out(words, message, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


def test_an_ascii_locale_prints_users_text():
    Path("site.toml").write_text('[x]\nvariables = {A = "café"}', encoding="utf-8")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    assert "café" in seatrial("env", "--shell", env=ascii_locale | {"SEATRIAL_SITE": "site.toml"}).stdout


def test_a_baseline_that_could_fail_nothing_is_refused(capsys):
    Path("nan.json").write_text(RESULT.replace('"x": 2', '"x": NaN'))
    assert main(["test", "--baseline", "nan.json"]) == 2 and "not a positive number" in capsys.readouterr().err


def test_case_names_ignore_letter_case():
    assert find_case("FSDP") == find_case("fsdp")


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else():
    path = Path("folder/file")
    write_atomically(path, "old")
    with pytest.raises(Failure, match="cannot write folder/file: No space"), atomic_writer(path) as stream:
        stream.write(b"new")
        raise OSError(28, "No space left on device")
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_secrets_are_blanked_and_the_rest_is_not(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_madeup123")
    assert (
        redact("a hf_madeup123 http://me:pw@host/x?token=abc&n=1 --api-key k")
        == "a *** http://***@host/x?token=***&n=1 --api-key ***"
    )
    kept = {"tokenizer": "bytes", "tokens_per_second": 3.0, "line": "--tokenizer bytes"}
    assert redact_all(kept | {"hf_token": "x"}) == kept | {"hf_token": "***"}


@pytest.mark.parametrize(
    "header",
    [
        "Bearer {}",
        "Authorization: Bearer {}",
        "authorization=Basic {}==,tenant=a",
        "Authorization=Bearer%20{}",
        '{{"Authorization": "Token {}"}}',
        "X-Auth-Token: {}",
        "api-key: {}",
    ],
)
def test_a_credential_in_a_header_is_blanked_whatever_its_variable_is_called(header, monkeypatch):
    secret = "bWFkZTp1cA.x-9"
    assert secret not in redact(f"sent {header.format(secret)}")
    monkeypatch.setenv("NCCL_PROFILER_HEADERS", header.format(secret))
    assert secret not in redact(f"the server does not know {secret}==")
    for harmless in ("unknown token: <|endoftext|>", "the bearer of it", "authorization failed"):
        assert redact(harmless) == harmless
