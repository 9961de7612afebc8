# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The families, in order of preference."""

from seatrial.models.family import Family
from seatrial.models.library.family import LIBRARY
from seatrial.models.llama.family import LLAMA
from seatrial.models.mixtral.family import MIXTRAL
from seatrial.models.own import OWN
from seatrial.spec.preset import Shape

FAMILIES = (LLAMA, MIXTRAL, LIBRARY, OWN)


def family_of(shape: Shape) -> Family:
    return next(family for family in FAMILIES if family.has(shape))
