# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Probes of each host that need no process group."""
