# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Downloading the images: each file once, and whole."""

import http.client
import os
import urllib.request
from pathlib import Path

from seatrial.base.console import progress, tell
from seatrial.base.errors import Failure
from seatrial.base.files import exclusive, write_atomically
from seatrial.data import mnist
from seatrial.data.reach import first_answering
from seatrial.protocol import Kind

_MIRRORS = {
    "mnist": ("https://ossci-datasets.s3.amazonaws.com/mnist", "https://storage.googleapis.com/cvdf-datasets/mnist"),
    "fashion-mnist": ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",),
}
_ANSWER_SECONDS = 10
_STALL_SECONDS = 30
_MAX_FILE_BYTES = 256 << 20


def fetch(name: str, data_dir: Path) -> None:
    missing = [] if name == "digits" else [file for file in mnist.FILES if not mnist.locate(name, data_dir, file)]
    if not missing:
        return
    own = os.environ.get("SEATRIAL_MNIST_MIRROR")
    urls = {f"{mirror}/{missing[0]}.gz": mirror for mirror in ([own.rstrip("/")] if own else _MIRRORS[name])}
    answering = first_answering(list(urls), _ANSWER_SECONDS)
    if answering is None:
        raise Failure(
            f"{name} is not in {data_dir}, and no mirror answered ({', '.join(urls.values())}). "
            f"Run `seatrial prepare ddp --dataset {name}` where there is a network, or set SEATRIAL_MNIST_MIRROR.",
            kind=Kind.OFFLINE,
        )
    for file in missing:
        target = mnist.download_folder(name, data_dir) / f"{file}.gz"
        with exclusive(target):
            if not target.exists():
                write_atomically(target, _download(f"{urls[answering]}/{file}.gz", file))


def _download(url: str, file: str) -> bytes:
    tell(f"downloading {file}")
    data = bytearray()
    try:
        with (
            urllib.request.urlopen(url, timeout=_STALL_SECONDS) as response,
            progress(file, response.length) as advance,
        ):
            while (block := response.read(1 << 16)) and len(data) < _MAX_FILE_BYTES:
                data += block
                advance(len(block))
        mnist.parse_idx(bytes(data), file)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Failure(f"the download of {url} failed: {error}", kind=Kind.DATA) from None
    return bytes(data)
