# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The Hugging Face hub, for nodes that are often offline and jobs whose ranks all ask at once."""

import functools
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from seatrial.base.errors import Failure, UsageError, import_extra
from seatrial.base.files import cache_dir, exclusive
from seatrial.data.reach import first_answering
from seatrial.protocol import Kind

T = TypeVar("T")
_ANSWER_SECONDS = 10
_PATIENCE_SECONDS = 15  # The libraries back off and retry too, within each of our tries.
_ADVICE = "Where there is a network, run `seatrial prepare CASE` with the same flags first."


def is_local(name: str) -> bool:
    """Whether `name` is meant as a path, even if nothing is there."""
    suffixes = (".txt", ".md", ".json", ".jsonl", ".gz", ".parquet")
    return (
        os.path.exists(name)
        or name.startswith((".", "/", "~"))
        or name.count("/") > 1
        or name.lower().endswith(suffixes)
    )


def file_of(source: str, name: str) -> Path:
    if path := optional_file_of(source, name):
        return path
    raise UsageError(f"{source} has no {name}")


def optional_file_of(source: str, name: str) -> Path | None:
    """A file of a local folder or a hub model. One that is cached costs no request."""
    if is_local(source):
        folder = Path(source).expanduser()
        if not folder.is_dir():
            raise UsageError(f"there is no folder {source}")
        return folder / name if (folder / name).exists() else None
    hub = import_extra("huggingface_hub", "hub")
    cached = hub.try_to_load_from_cache(source, name)
    if cached is None:
        require_reachable(source)
        with exclusive(cache_dir() / "hub"):  # One rank downloads, and the others then find it cached.
            cached = hub.try_to_load_from_cache(source, name)
            if cached is None:
                cached = patiently(source, functools.partial(_download, source, name))
    return Path(cached) if isinstance(cached, str) else None


def _download(source: str, name: str) -> str | None:
    hub = import_extra("huggingface_hub", "hub")
    if not os.isatty(2):
        hub.utils.disable_progress_bars()
    try:
        return str(hub.hf_hub_download(source, name))
    except hub.errors.RemoteEntryNotFoundError:
        return None


def require_reachable(what: str) -> None:
    constants = import_extra("huggingface_hub", "hub").constants
    if constants.HF_HUB_OFFLINE:
        raise Failure(f"{what} is not on this host, and HF_HUB_OFFLINE is set. {_ADVICE}", kind=Kind.OFFLINE)
    if not _answers(constants.ENDPOINT):
        raise Failure(
            f"{what} is not on this host, and the hub at {constants.ENDPOINT} does not answer. {_ADVICE}",
            kind=Kind.OFFLINE,
        )


@functools.cache
def _answers(endpoint: str) -> bool:
    return first_answering([endpoint], _ANSWER_SECONDS, also_fine=range(400, 500)) is not None


def patiently(what: str, fetch: Callable[[], T]) -> T:
    """Wait out a rate limit, at a different pace on each rank."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            return fetch()
        except Failure:
            raise
        except Exception as error:  # The hub's libraries raise many kinds, and wrap one in another.
            text = " ".join(f"{error} {error.__cause__ or ''}".split())
            if "429" not in text:
                raise Failure(f"cannot get {what} from the hub: {text[:300]} {_ADVICE}", kind=Kind.DATA) from None
            time.sleep(random.SystemRandom().uniform(0.5, 3))
    raise Failure(f"the hub keeps answering 429 (too many requests) for {what}. {_ADVICE}", kind=Kind.DATA)
