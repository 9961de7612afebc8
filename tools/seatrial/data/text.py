# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""From `--dataset` and `--tokenizer` to batches."""

import argparse
import io
import platform
from pathlib import Path
from typing import BinaryIO

import torch

from seatrial.base.console import say, tell
from seatrial.base.files import exclusive
from seatrial.base.text import COMPRESSED
from seatrial.data import corpus, hub, token_file
from seatrial.data.chat import ChatTemplate
from seatrial.data.stream import StreamBatches, open_stream, open_stream_together, stream_pieces
from seatrial.data.token_file import TOKEN_BYTES, Draw, FileBatches
from seatrial.data.tokenizer import Tokenizer
from seatrial.distributed.runtime import gather, is_set_up

Batches = FileBatches | StreamBatches


def open_batches(args: argparse.Namespace, tokenizer: Tokenizer, draw: Draw) -> Batches:
    """Each `next()` gives this rank's share of a global batch, with one token more than the context."""
    if not _is_on_the_hub(args):
        return FileBatches(_local_tokens(args.dataset, tokenizer), args.dataset, draw)
    prepared = _prepared_path(args, tokenizer)
    # All ranks read alike, or some would wait for the others to open the stream.
    if all(gather(prepared.exists())) if is_set_up() else prepared.exists():
        return FileBatches(prepared.open("rb"), f"the prepared part of {args.dataset}", draw)
    return StreamBatches(open_stream_together(args.dataset, args.dataset_config_name), args.dataset, tokenizer, draw)


def prepared_shortfall(args: argparse.Namespace, tokenizer: Tokenizer, global_batch: int) -> str | None:
    """A warning, if `seatrial prepare` fetched less than this run reads."""
    path, needed = _prepared_path(args, tokenizer), _tokens_needed(args, global_batch)
    if _is_on_the_hub(args) and path.exists() and (have := path.stat().st_size // TOKEN_BYTES) < needed:
        return (
            f"{have:,} tokens of {args.dataset} are prepared and this run reads {needed:,}, so they repeat. `seatrial"
            " prepare` fetches more."
        )
    return None


def passed_over(args: argparse.Namespace) -> str | None:
    is_local_text = args.dataset.lower() != "builtin" and hub.is_local(args.dataset)
    return corpus.passed_over(corpus.corpus_files(args.dataset)) if is_local_text else None


def prepare(args: argparse.Namespace, global_batch: int) -> None:
    tokenizer = Tokenizer(args.tokenizer)
    tokenizer.require_fit(args.vocab_size)
    if _is_on_the_hub(args):
        path = _prepared_path(args, tokenizer)
        with exclusive(path):
            if not path.exists() or prepared_shortfall(args, tokenizer, global_batch):
                pieces = stream_pieces(open_stream(args.dataset, args.dataset_config_name), args.dataset)
                token_file.write_tokens(path, pieces, tokenizer, _tokens_needed(args, global_batch))
        size = path.stat().st_size
    else:
        size = _local_tokens(args.dataset, tokenizer).seek(0, io.SEEK_END)
    if warning := passed_over(args):
        tell(f"warning: {warning}")
    say(f"{args.dataset} is ready: {size // TOKEN_BYTES:,} tokens of {args.tokenizer}")


def to_device(batch: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, so that the copy overlaps the work that is still queued."""
    return batch if device.type == "cpu" else batch.pin_memory().to(device, non_blocking=True)


def _is_on_the_hub(args: argparse.Namespace) -> bool:
    return not (args.dataset.lower() == "builtin" or hub.is_local(args.dataset))


def _tokens_needed(args: argparse.Namespace, global_batch: int) -> int:
    return int((args.max_steps + 1) * global_batch * (args.max_context_width + 1) / (1 - token_file.HELD_OUT_SHARE))


def _prepared_path(args: argparse.Namespace, tokenizer: Tokenizer) -> Path:
    return token_file.cache_path(tokenizer, "hub", args.dataset, args.dataset_config_name)


def _local_tokens(name: str, tokenizer: Tokenizer) -> BinaryIO:
    if name.lower() == "builtin" and tokenizer.file is None:  # Quicker than a cache, and needs no writable folder.
        return io.BytesIO(tokenizer.encode(list(corpus.builtin_pieces())).tobytes())
    if name.lower() == "builtin":
        path = token_file.cache_path(tokenizer, "builtin", platform.python_version())
        return token_file.cached_tokens(path, corpus.builtin_pieces(), tokenizer)
    files = corpus.corpus_files(name)
    known = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]
    # Release 0.1.0 passed over these in a folder, so the tokens that it cached lack them.
    unpacked = [file.name for file in files if file.suffix.lower() in COMPRESSED and file.suffix.lower() != ".gz"]
    template = ChatTemplate(tokenizer) if corpus.has_chats(files) else None
    path = token_file.cache_path(tokenizer, known, *unpacked, *([template.fingerprint] if template else []))
    return token_file.cached_tokens(path, corpus.file_pieces(files, template.render if template else None), tokenizer)
