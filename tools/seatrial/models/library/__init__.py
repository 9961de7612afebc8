# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Any causal model of `transformers`, by that library's own classes."""
