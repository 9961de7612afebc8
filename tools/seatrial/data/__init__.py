# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""What the cases train on: images, corpora, streams and tokenizers."""
