# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Which images a run trains on, with one outcome for all ranks."""

import argparse
from pathlib import Path

from seatrial.base.console import say
from seatrial.base.errors import Failure
from seatrial.base.flags import Parser
from seatrial.data import mnist
from seatrial.data.mnist_download import fetch
from seatrial.distributed.runtime import gather, watchdog
from seatrial.protocol import Kind
from seatrial.training.lifecycle import Lifecycle


def add_data_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--dataset", type=str.lower, choices=mnist.DATASETS, help="default: mnist, or digits if it cannot be had")
    add("--data_dir", type=Path, default=mnist.default_folder(), help="IDX files, flat or in torchvision's layout")


def prepare(args: argparse.Namespace) -> None:
    name = args.dataset or "mnist"
    fetch(name, args.data_dir)
    say(f"{name} is ready: {len(mnist.load(name, args.data_dir).train[1]):,} training images")


def images_for(run: Lifecycle, name: str | None, data_dir: Path) -> mnist.Images:
    """The set of that name. With no name: MNIST, or the digits if it is not to be had."""
    wanted, unreachable = name or "mnist", None
    with watchdog().busy():
        try:
            if run.world.local_rank == 0:
                fetch(wanted, data_dir)
        except Failure as failure:
            if name or failure.kind is not Kind.OFFLINE:
                raise
            unreachable = failure.message
        unreachable = next(filter(None, gather(unreachable)), None)
    if unreachable:
        run.warn("dataset", f"training on the built-in digits instead of MNIST: {unreachable}")
    images = mnist.load("digits" if unreachable else wanted, data_dir)
    if images.content != images.name:
        run.warn(
            "dataset", f"the {images.name} files under {data_dir} hold {images.content}, whose accuracy floor applies"
        )
    return images
