# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Names that scripts written for ezpz call. docs/ezpz.md maps them."""

import logging
import os
import sys
from typing import Any

import torch

from seatrial.base.errors import unknown
from seatrial.distributed import device as devices
from seatrial.distributed.ddp import wrap_model_for_ddp
from seatrial.distributed.runtime import get_rank, setup_torch, world

_IS_BF16 = {"bfloat16": True, "bf16": True, "float32": False, "fp32": False}


def get_logger(name: str | None = None, level: str | None = None, rank_zero_only: bool = True) -> logging.Logger:
    """It prints from rank 0. The other ranks print only errors, since rank 0 may never hear of those."""
    logger = logging.getLogger(name or "seatrial.script")
    logger.setLevel((level or os.environ.get("LOG_LEVEL") or "INFO").upper())
    logger.propagate = False
    logger.handlers = [each for each in logger.handlers if not isinstance(each, _RankHandler)]
    logger.addHandler(_RankHandler(logging.ERROR if rank_zero_only else logging.NOTSET))
    return logger


class _RankHandler(logging.StreamHandler):  # type: ignore[type-arg]
    def __init__(self, level_of_other_ranks: int) -> None:
        super().__init__(sys.stdout)
        self._level_of_other_ranks = level_of_other_ranks
        self.setFormatter(logging.Formatter("[%(asctime)s][%(levelname)s][rank %(rank)d] %(message)s"))

    def filter(self, record: logging.LogRecord) -> bool:
        """Only now is the rank sure: loggers are made on import, before the process group."""
        rank = record.__dict__["rank"] = get_rank()
        return rank == 0 or record.levelno >= self._level_of_other_ranks


def get_torch_device() -> torch.device:
    """This rank's. It joins the job if the script has not."""
    setup_torch()
    return world().device


def synchronize() -> None:
    devices.synchronize(get_torch_device())


def wrap_model(model: torch.nn.Module, use_fsdp: bool = True, dtype: str = "bfloat16") -> Any:
    """`dtype` is what FSDP computes in."""
    if dtype not in _IS_BF16:
        raise unknown("dtype", dtype, _IS_BF16)
    if not use_fsdp:
        return wrap_model_for_ddp(model)
    from seatrial.distributed.fsdp import wrap_model_for_fsdp  # It takes a second, which DDP need not pay.

    return wrap_model_for_fsdp(model, bf16=_IS_BF16[dtype])
