# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
