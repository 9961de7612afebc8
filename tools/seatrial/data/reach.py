# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Whether a server can be reached, within a time that holds even when name look-ups hang."""

import contextlib
import http.client
import queue
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Collection

_NO_HEAD_METHOD = (405, 501)


def first_answering(urls: list[str], seconds: float, also_fine: Collection[int] = ()) -> str | None:
    answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def ask(url: str) -> None:
        try:
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=seconds).close()
            answers.put(url)
        except urllib.error.HTTPError as error:
            answers.put(url if error.code in (*_NO_HEAD_METHOD, *also_fine) else None)
        except (OSError, ValueError, http.client.HTTPException):
            answers.put(None)

    for url in urls:
        threading.Thread(target=ask, args=(url,), daemon=True).start()
    deadline = time.monotonic() + seconds
    with contextlib.suppress(queue.Empty):
        for _ in urls:
            if answer := answers.get(timeout=max(0, deadline - time.monotonic())):
                return answer
    return None
