# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The run: steps, stopping, checkpoints, history and the verdict."""
