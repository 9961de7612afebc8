# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Mixtral: a Llama whose blocks route each token to a few of their experts."""
