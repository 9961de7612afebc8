# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The models that the cases and checks train, and the ways to split them."""
