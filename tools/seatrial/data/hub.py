# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The Hugging Face hub, for nodes that are often offline and jobs whose ranks all ask at once."""

import functools
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from seatrial.base.console import tell
from seatrial.base.errors import Failure, UsageError, import_extra
from seatrial.base.files import cache_dir, exclusive
from seatrial.data.reach import first_answering
from seatrial.protocol import Kind

T = TypeVar("T")
_ANSWER_SECONDS = 10
_PATIENCE_SECONDS = 20  # The libraries back off and retry too, within each of our tries.
_LONGEST_WAIT_SECONDS = 540  # The hub's windows are five minutes, and the other ranks wait for ten.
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
                cached = _download(source, name)
    return Path(cached) if isinstance(cached, str) else None


def _download(source: str, name: str) -> str | None:
    hub = import_extra("huggingface_hub", "hub")
    if not os.isatty(2):
        hub.utils.disable_progress_bars()
    try:
        return str(hub.hf_hub_download(source, name))
    except Exception as error:  # The library has waited and retried already, and raises many kinds.
        # A mirror's 404 lacks the hub's header, and the library then raises what it does for a lost connection.
        if isinstance(error, hub.errors.EntryNotFoundError) and _answer_behind(error)[0] == 404:
            return None
        raise _unobtainable(source, error) from None


def _unobtainable(what: str, error: Exception) -> Failure:
    text = " ".join(f"{error} {error.__cause__ or ''}".split())
    answer = f" (it answers {status})" if (status := _answer_behind(error)[0]) else ""
    return Failure(f"cannot get {what} from the hub{answer}: {text[:300]} {_ADVICE}", kind=Kind.DATA)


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
    return first_answering([endpoint], _ANSWER_SECONDS, also_fine=range(400, 600)) is not None


def patiently(what: str, fetch: Callable[[], T]) -> T:
    """For the hub's API, whose calls the library does not retry as it does downloads.

    Waits out a rate limit for as long as the hub says, and a server's error for a while.
    """
    began, pause = time.monotonic(), 1.0
    deadline = began + _PATIENCE_SECONDS
    while True:
        try:
            return fetch()
        except Failure:
            raise
        except Exception as error:  # The hub's libraries raise many kinds, and wrap one in another.
            status, headers = _answer_behind(error)
            if status != 429 and status < 500:
                raise _unobtainable(what, error) from None
        announced = _announced_wait(headers)
        wait = (announced or 0) + random.SystemRandom().uniform(pause / 2, pause)  # So that jobs do not ask together.
        if announced:
            deadline = min(time.monotonic() + wait + _PATIENCE_SECONDS, began + _LONGEST_WAIT_SECONDS)
        if time.monotonic() + wait > deadline:
            answer = "429 (too many requests)" if status == 429 else status
            raise Failure(f"the hub keeps answering {answer} for {what}. {_ADVICE}", kind=Kind.DATA)
        if announced:
            tell(f"the hub asks us to wait {announced} s for {what}")
        time.sleep(wait)
        pause = min(2 * pause, 8)


def _answer_behind(error: BaseException | None) -> tuple[int, Mapping[str, str]]:
    while error:
        if (response := getattr(error, "response", None)) is not None:
            return response.status_code, response.headers
        error = error.__cause__ or error.__context__
    return 0, {}


def _announced_wait(headers: Mapping[str, str]) -> int | None:
    if (after := headers.get("Retry-After", "").strip()).isdecimal():
        return int(after)
    spent = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", ""))
    return int(spent[1]) if spent else None
