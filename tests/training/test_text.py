# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Corpora, batches and the hub. The hub is a loopback stand-in, spoken to by the real libraries."""

import contextlib
import gzip
import hashlib
import io
import itertools
import json
import shutil
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from seatrial.data import corpus, token_file
from seatrial.data import hub as hub_access
from seatrial.data.token_file import Draw, FileBatches, shuffled
from seatrial.data.tokenizer import Tokenizer
from tests.ranks import Job
from tests.support import FSDP, losses_of, result_of, script, serving

COMMIT = "a" * 40
TINY = (
    "--device=cpu",
    "--bf16=0",
    "--hidden_width=32",
    "--num_layers=1",
    "--max_context_width=15",
    "--train_batch_size=2",
)


@given(st.integers(1, 300), st.text(max_size=3))
def test_shuffling_is_a_permutation(count, key):
    assert sorted(shuffled(index, count, key) for index in range(count)) == list(range(count))


def test_ranks_share_no_sample_and_validation_is_held_out():
    def batches(rank, ranks):
        return FileBatches(io.BytesIO(np.arange(103 * 4, dtype=np.uint32).tobytes()), "x", Draw(3, 8, rank, ranks, 5))

    def firsts(source, steps):
        return [source.next()[:, 0].tolist() for _ in range(steps)]

    whole, halves = batches(0, 1), [firsts(batches(rank, 2), 12) for rank in (0, 1)]
    one_pass = firsts(whole, 12)
    assert one_pass == [left + right for left, right in zip(*halves, strict=True)] and whole.passes == 0
    seen = {first for step in one_pass for first in step}
    held_out = [
        first for rank in (0, 1) for batch in batches(rank, 2).validation(9, 1) for first in batch[:, 0].tolist()
    ]
    assert len(seen) == 96 and len(set(held_out)) == 4 and min(held_out) > max(seen)
    assert firsts(whole, 1) != one_pass[:1] and whole.passes == 1


def test_every_local_format_gives_the_same_documents():
    texts = ["first\n", "zweite ü\n"]
    lines = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in texts)
    for number, text in enumerate(texts):
        script(f"folder/sub/{number}.TXT", text)
    script("folder/.hidden/x.txt", "no")
    Path("a.json.gz").write_bytes(gzip.compress(lines.encode()))
    pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2], "text": texts}), "a.parquet")
    for name in ("folder", script("a.jsonl", lines), "a.json.gz", "a.parquet"):
        assert list(corpus.file_pieces(corpus.corpus_files(str(name)))) == [texts[0], None, texts[1], None]


def test_memory_does_not_grow_with_the_corpus():
    peaks = []
    for megabytes in (3, 30):
        path = script("corpus.txt", ("x" * 999 + "\n") * 1000 * megabytes)
        tracemalloc.start()
        token_file.write_tokens(Path("tokens"), corpus.file_pieces([path]), Tokenizer("bytes"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert Path("tokens").stat().st_size > 120e6 and peaks[1] < 1.5 * peaks[0]


@contextlib.contextmanager
def hub(*shard_rows, busy=lambda: False, refusal=lambda: (429, b"", {})):
    """Serves the data set lab/rows and the tokenizer lab/words."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0} | {f"w{n}": n for n in range(1, 200)}, "</s>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    numbers = iter(range(10**6))
    shards = {
        f"train-{shard}.jsonl": (
            "".join(
                json.dumps({"text": f"w{1 + n // 199} w{1 + n % 199} w9"}) + "\n"
                for _, n in zip(range(rows), numbers, strict=False)
            ).encode()
        )
        for shard, rows in enumerate(shard_rows)
    }
    files = shards | {"tokenizer.json": words.to_str().encode()}

    def answer(request):
        path = unquote(urlsplit(request.path).path)
        listing = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in shards.items()]
        if busy():
            return refusal()
        if "/resolve/" in path and (data := files.get(path.rpartition("/")[2])):
            first, _, last = request.headers.get("Range", "bytes=0-")[6:].partition("-")
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}
            return (
                206 if "Range" in request.headers else 200,
                data[int(first) : int(last) + 1 if last else None],
                headers,
            )
        if path.endswith(f"/tree/{COMMIT}"):
            return 200, json.dumps(listing).encode(), {}
        if "/paths-info/" in path:
            wanted = parse_qs(request.body.decode()).get("paths", [])
            return 200, json.dumps([entry for entry in listing if entry["path"] in wanted]).encode(), {}
        if path.startswith("/api/datasets/lab/rows") and "/tree/" not in path:
            return (
                200,
                json.dumps(
                    {"id": "lab/rows", "sha": COMMIT, "siblings": [{"rfilename": name} for name in shards]}
                ).encode(),
                {},
            )
        return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}

    with serving(answer) as (url, seen):
        yield (
            {"HF_ENDPOINT": url, "HF_HOME": Path("hf").resolve(), "HF_HUB_CACHE": None, "HF_HUB_ETAG_TIMEOUT": 20},
            seen,
        )


def on_hub(size, name, env, *flags):
    return Job(
        size,
        FSDP,
        *TINY,
        "--dataset=lab/rows",
        "--tokenizer=lab/words",
        "--lr_decay_iters=40",
        f"--output_dir={name}",
        *flags,
        env=env,
    )


def test_a_stream_resumes_exactly_and_says_so_when_it_cannot():
    flags = ("--max_context_width=63", "--validation_freq=9", "--checkpoint_freq=11")
    with hub(700, 300) as (env, _):
        on_hub(2, "whole", env, *flags, "--max_steps=19").finish()
        on_hub(2, "parts", env, *flags, "--max_steps=11").finish()
        shutil.copytree("parts", "other")
        on_hub(2, "parts", env, *flags, "--max_steps=19").finish()
        assert "starts again: some text repeats" in on_hub(1, "other", env, *flags, "--max_steps=12").finish()
    assert losses_of("parts") == losses_of("whole") and len(losses_of("whole")) == 19


def test_uneven_shards_give_all_ranks_the_same_steps_and_different_rows():
    source = """
    import seatrial
    from seatrial.data import stream
    from seatrial.data import token_file
    from seatrial.data import tokenizer
    rank = seatrial.setup_torch("cpu")
    rows, words = stream.open_stream("lab/rows", None), tokenizer.Tokenizer("lab/words")
    batches = stream.StreamBatches(rows, "x", words, token_file.Draw(3, 4, rank, 2, 5))
    open(f"rank{rank}", "w").write(str([(batches.next()[:, 1].tolist(), batches.passes) for _ in range(4)]))
    """
    with hub(9, 4) as (env, _):
        Job(2, source, env=env).finish()
    steps = [eval(Path(f"rank{rank}").read_text()) for rank in (0, 1)]
    long, short = ([row for rows, _ in own for row in rows] for own in steps)
    assert len(set(long)) == 8 and set(short) == {10, 11, 12, 13} and not set(long) & set(short)
    assert [passes for _, passes in steps[0]] == [passes for _, passes in steps[1]] == [0, 0, 1, 1]


def test_a_rate_limit_is_survived_and_a_prepared_run_asks_nothing():
    times = []

    def over_three_a_second():
        times.append(time.monotonic())
        return len(times) > 3 and times[-1] - times[-4] < 1

    with hub(500, busy=over_three_a_second) as (env, seen):
        Job(4, FSDP, *TINY, "--tokenizer=lab/words", "--max_steps=1", env=env).finish()
        assert sum(method == "GET" and path.endswith("tokenizer.json") for method, path in seen) <= 2
    with hub(500) as (env, seen):
        assert "is ready" in on_hub(1, "x", env, "--prepare", "--world_size=4", "--max_steps=5").finish()
        seen.clear()
        on_hub(4, "out", env | {"HF_HUB_OFFLINE": 1}, "--max_steps=5").finish()
        assert not seen and "dataset" not in result_of("out")["by_name"]


def test_a_file_that_a_mirror_lacks_is_absent_and_one_that_it_refuses_is_an_error():
    source = """
    import pytest
    from seatrial.base.errors import Failure
    from seatrial.data import hub
    assert hub.optional_file_of("lab/model", "absent.json") is None
    with pytest.raises(Failure, match="403"):
        hub.optional_file_of("lab/model", "refused.json")
    """
    with serving(lambda request: (403 if "refused" in request.path else 404, b"", {})) as (url, _):
        Job(1, source, env={"HF_ENDPOINT": url, "HF_HOME": Path("hf").resolve(), "HF_HUB_CACHE": None}).finish()


def test_an_announced_wait_is_kept_and_a_servers_error_is_tried_again(monkeypatch):
    clock, answers = [0.0], [(429, {"RateLimit": '"api";r=0;t=280'}), (503, {}), (429, {"Retry-After": "40"})]
    monkeypatch.setattr(hub_access, "time", SimpleNamespace(monotonic=lambda: sum(clock), sleep=clock.append))

    def fetch():
        if answers:
            status, headers = answers.pop(0)
            error = OSError("refused")
            error.response = SimpleNamespace(status_code=status, headers=headers)
            raise ConnectionError("as datasets wraps it") from error
        return "got it"

    assert hub_access.patiently("x", fetch) == "got it" and clock[1] > 280 and clock[3] > 40


def test_one_rank_finds_the_files_and_each_reads_only_its_own_though_the_hub_falters():
    source = """
    import seatrial
    from seatrial.data import stream, token_file, tokenizer
    rank = seatrial.setup_torch("cpu")
    if rank:
        stream.open_stream = None
    rows, words = stream.open_stream_together("lab/rows", None), tokenizer.Tokenizer("lab/words")
    batches = stream.StreamBatches(rows, "x", words, token_file.Draw(3, 12, rank, 3, 5))
    open(f"rank{rank}", "w").write(str(sorted({row for _ in range(2) for row in batches.next()[:, 1].tolist()})))
    """
    requests = itertools.count()
    with hub(4, 4, busy=lambda: next(requests) in (0, 1, 2), refusal=lambda: (503, b"", {})) as (env, _):
        Job(3, source, env=env).finish()
    assert [eval(Path(f"rank{rank}").read_text()) for rank in range(3)] == [[1, 3], [5, 6, 7, 8], [2, 4]]


@pytest.mark.parametrize("flag", ["--tokenizer=lab/words", "--dataset=lab/rows"])
def test_an_unreachable_hub_names_prepare(flag):
    assert "seatrial prepare" in " ".join(Job(2, FSDP, *TINY, flag).finish(1).split())


def test_a_lasting_rate_limit_advises_downloading_first():
    with hub(busy=lambda: True) as (env, _):
        output = " ".join(Job(1, FSDP, *TINY, "--tokenizer=lab/words", env=env).finish(1).split())
    assert "429" in output and "seatrial prepare" in output and "Traceback" not in output
