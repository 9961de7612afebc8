# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Each noun with its plural, as bytes."""

from pathlib import Path

import inflection
import torch

WIDTH = 24


def sequences():
    nouns = Path(__file__).with_name("nouns.txt").read_text().split()
    return torch.tensor([list(f"{noun}>{inflection.pluralize(noun)}".ljust(WIDTH).encode()) for noun in nouns])
