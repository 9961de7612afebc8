# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Surveys the hosts, plans what to measure, judges the measurements and confirms suspects. It needs no torch."""
