# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The value of `--inject`."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

CASE_KINDS = ("kill", "hang", "nan", "slow", "node")
CHECK_KINDS = (*CASE_KINDS, "corrupt")


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    step: int

    @property
    def lasts(self) -> bool:
        """The other kinds strike once."""
        return self.kind in ("slow", "corrupt")

    def __str__(self) -> str:
        return f"{self.kind}:rank={self.rank},step={self.step}"


def fault_parser(kinds: Sequence[str]) -> Callable[[str], Fault]:
    def parse(text: str) -> Fault:
        kind, _, rest = text.lower().replace(" ", "").partition(":")
        pairs = [re.fullmatch(r"(rank|step)=(\d{1,9})", part) for part in rest.split(",") if part]
        values = {pair[1]: int(pair[2]) for pair in pairs if pair}
        if kind not in kinds or len(values) != len(pairs) or values.get("step") == 0:
            raise argparse.ArgumentTypeError(
                f"expected KIND:rank=R,step=S, with KIND one of {', '.join(kinds)} and S from 1, got {text!r}"
            )
        return Fault(kind, values.get("rank", 0), values.get("step", 1))

    return parse
