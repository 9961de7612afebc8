# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Reading the variables that schedulers and launchers set."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from seatrial.base.errors import UsageError
from seatrial.protocol import JobContext

Env = Mapping[str, str]
STANDARD_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    source: str = "no launcher"

    def variables(self) -> dict[str, str]:
        values = (self.rank, self.size, self.local_rank, self.local_size)
        return dict(zip(STANDARD_VARIABLES, map(str, values), strict=True))


def integer_variable(env: Env, *names: str) -> int | None:
    """The value of the first of `names` that is set."""
    for name in names:
        if text := env.get(name, "").strip():
            if not text.isdecimal():
                raise UsageError(f"{name} must be a whole number, and is {text!r}")
            return int(text)
    return None


def listed_devices(env: Env, *names: str) -> int | None:
    """The length of the first of these lists of devices that names any."""
    lists = (env[name] for name in names if env.get(name, "") not in ("", "-1", "NoDevFiles"))
    return next((len(text.split(",")) for text in lists), None)


def job_context(env: Env) -> JobContext:
    try:
        return JobContext.decode(env)
    except msgspec.ValidationError as error:
        name = str(error).rpartition("$.")[2].rstrip("`")
        raise UsageError(f"{name} must be a whole number, and is {env[name]!r}") from None
