# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""A compact Llama: the model, its weights, and the ways to split it."""
