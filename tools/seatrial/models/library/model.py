# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A `transformers` model behind the call that every family has."""

import torch

from seatrial.models.family import Model
from seatrial.models.library.shape import LibraryShape, meta_model
from seatrial.models.loss import whole_cross_entropy


class LibraryModel(Model):
    shape: LibraryShape

    def __init__(self, shape: LibraryShape) -> None:
        super().__init__(shape)
        self.inner = meta_model(shape.config)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor | None = None, *, share: float = 1) -> torch.Tensor:
        # As for our Mixtral, validation leaves the balancing loss out.
        balancing = self.shape.router_aux_loss_coef if self.training and targets is not None else None
        asked = {"output_router_logits": True} if balancing else {}
        output = self.inner(input_ids=tokens, use_cache=False, **asked)
        logits: torch.Tensor = output.logits
        if targets is None:
            return logits
        # Not the library's own loss, which wants the tokens as their own labels and so learns from one fewer.
        loss = whole_cross_entropy(logits, targets) / share
        return loss + balancing * output.aux_loss if balancing else loss
