# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A `transformers` model behind the call that every family has."""

import torch
import torch.nn.functional as F

from seatrial.models.family import Model
from seatrial.models.library.shape import LibraryShape, meta_model


class LibraryModel(Model):
    shape: LibraryShape

    def __init__(self, shape: LibraryShape) -> None:
        super().__init__(shape)
        self.inner = meta_model(shape.config)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor | None = None) -> torch.Tensor:
        output = self.inner(input_ids=tokens, use_cache=False)
        logits: torch.Tensor = output.logits
        if targets is None:
            return logits
        # Not the library's own loss, which wants the tokens as their own labels and so learns from one fewer.
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        if self.training and getattr(output, "aux_loss", None) is not None:
            loss = loss + getattr(self.inner.config, "router_aux_loss_coef", 0) * output.aux_loss
        return loss
