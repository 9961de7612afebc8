# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What the ranks measure for acceptance. A probe returns numbers, and judges nothing.

Each probe is a module with `measure(bench, order)`. The records of its order and its answer are in `acceptance/`.
One that must begin before its order comes has `begin_on_host()` too, which the first agent of each host calls.
"""
