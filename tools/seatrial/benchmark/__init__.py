# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""`seatrial benchmark`: run cases repeatedly, and hold what they measure against a baseline."""
