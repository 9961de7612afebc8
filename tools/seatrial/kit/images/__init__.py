# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""For a case that classifies small images, epoch by epoch."""

from seatrial.data.mnist import CLASSES, PIXELS
from seatrial.kit.images.epochs import Epochs
from seatrial.kit.images.source import add_data_flags, prepare

__all__ = ["CLASSES", "PIXELS", "Epochs", "add_data_flags", "prepare"]
