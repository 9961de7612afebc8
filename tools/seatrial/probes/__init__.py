# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What the ranks measure for acceptance. A probe returns numbers, and judges nothing.

Each probe is a module with `measure(bench, order)`. The records of its order and its answer are in `acceptance/`.
"""
