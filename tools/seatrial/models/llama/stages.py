# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The Llama cut into pipeline stages, run by `torch.distributed.pipelining`."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining

from seatrial.base.errors import UsageError
from seatrial.distributed.runtime import world
from seatrial.models.llama.model import Llama, rotary_table
from seatrial.models.weights import draw_weights
from seatrial.spec.preset import Shape

# Each schedule's class, and the stages that it puts on one rank.
SCHEDULES = {
    "gpipe": (pipelining.ScheduleGPipe, 1),
    "1f1b": (pipelining.Schedule1F1B, 1),
    "interleaved_1f1b": (pipelining.ScheduleInterleaved1F1B, 2),
    "looped_bfs": (pipelining.ScheduleLoopedBFS, 2),
    "interleaved_zero_bubble": (pipelining.ScheduleInterleavedZeroBubble, 2),
}


def stage_count(schedule: str, ranks: int) -> int:
    # A lone rank gets one stage: older torch would have its second stage send to itself.
    return SCHEDULES[schedule][1] * ranks if ranks > 1 else 1


def require_feasible(schedule: str, ranks: int, layers: int, microbatches: int) -> None:
    if layers < stage_count(schedule, ranks):
        raise UsageError(
            f"{schedule} on {ranks} ranks needs at least {stage_count(schedule, ranks)} layers, and the model has"
            f" {layers}"
        )
    if schedule != "gpipe" and microbatches < ranks:
        raise UsageError(
            f"{schedule} on {ranks} ranks needs at least {ranks} microbatches, and --microbatches is {microbatches}"
        )
    if schedule.startswith("interleaved") and microbatches % (microbatches // ranks):
        raise UsageError(
            f"{schedule} cannot share {microbatches} microbatches into equal rounds. Use a multiple of {ranks}."
        )


class Stage(nn.Module):
    def __init__(self, model: Llama, layers: range) -> None:
        super().__init__()
        self.shape = model.shape
        self.embed_tokens = model.embed_tokens if layers.start == 0 else None
        self.blocks = nn.ModuleList(model.layers[str(index)] for index in layers)
        self.norm = model.norm if layers.stop == model.shape.num_layers else None
        self.head = (model.lm_head or model.embed_tokens) if self.norm else None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        table = rotary_table(self.shape, inputs.shape[1], inputs.device)
        hidden: torch.Tensor = self.embed_tokens(inputs) if self.embed_tokens else inputs
        for block in self.blocks:
            hidden = block(hidden, table)
        return F.linear(self.norm(hidden), self.head.weight) if self.norm and self.head else hidden


class Pipeline:
    """This rank's stages. `model` holds just their parameters, under the whole model's names."""

    def __init__(self, shape: Shape, schedule: str, microbatches: int, seed: int) -> None:
        here, count = world(), stage_count(schedule, world().size)
        self._is_first, self._is_last, self._microbatches = here.rank == 0, here.rank == here.size - 1, microbatches
        with torch.device("meta"):
            self.model = model = Llama(shape)
        own = {
            index: range(index * shape.num_layers // count, (index + 1) * shape.num_layers // count)
            for index in range(here.rank, count, here.size)
        }
        modules = {index: Stage(model, layers) for index, layers in own.items()}
        used = {id(module) for stage in modules.values() for module in stage.modules()}
        for parent in (model.layers, model):
            for name, child in list(parent.named_children()):
                if id(child) not in used and child is not model.layers:
                    delattr(parent, name)
        model.to_empty(device=here.device)
        draw_weights(model, seed, here.device)

        # Tied embeddings lie on the first and the last rank, which add up their gradients.
        self._tied_ends = _end_ranks() if shape.tie_embeddings and here.size > 1 else None
        self.duplicates = ["embed_tokens.weight"] if self._tied_ends is not None and self._is_last else []
        stages = [pipelining.PipelineStage(module, index, count, here.device) for index, module in modules.items()]
        kind, per_rank = SCHEDULES[schedule]
        self._scale = 1.0
        # torch would divide all gradients by the microbatches at each call, those of earlier calls included.
        self._schedule = kind(
            stages if per_rank > 1 else stages[0], microbatches, loss_fn=self._loss, scale_grads=False
        )

    def accumulate(self, batch: torch.Tensor, micro_batch: int) -> torch.Tensor | None:
        """Forward and backward over `batch`, in as many rounds as it takes. The last rank gets the mean loss."""
        self._scale = micro_batch / len(batch)
        losses: list[torch.Tensor] = []
        for tokens in batch.split(micro_batch * self._microbatches):
            inputs = [tokens[:, :-1].contiguous()] if self._is_first else []
            of_round: list[torch.Tensor] = []
            self._schedule.step(
                *inputs, target=tokens[:, 1:] if self._is_last else None, losses=of_round, return_outputs=False
            )
            losses += [loss.detach() for loss in of_round]
        if self._tied_ends is not None and (self._is_first or self._is_last):
            gradient = self.model.embed_tokens.weight.grad
            assert gradient is not None
            dist.all_reduce(gradient, group=self._tied_ends)
        return torch.stack(losses).sum() if losses else None

    def _loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten()) * self._scale


@functools.cache
def _end_ranks() -> Any:
    return dist.new_group([0, world().size - 1])
