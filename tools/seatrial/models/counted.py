# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The shape of a model that seatrial did not write. No formula gives its sizes, so they are counted on the model."""

from seatrial.spec.preset import Shape


class CountedShape(Shape, frozen=True, kw_only=True):
    model_type: str  # type: ignore[assignment]
    counted: int
    largest_block: int
    multiplied: int
    """The weights that each token is multiplied with."""

    @property
    def experts(self) -> int:
        """None that seatrial could place."""
        return 0

    @property
    def experts_per_token(self) -> int:
        return 0

    @property
    def block_parameters(self) -> int:
        return self.largest_block

    @property
    def parameters(self) -> int:
        return self.counted
