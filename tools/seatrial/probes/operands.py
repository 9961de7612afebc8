# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Large random matrices that cost the host little: it draws a few hundred rows, and the device repeats them."""

import torch

from seatrial.probes.bench import LARGEST_ERROR, seeded

# More than a kernel's tile has, so it draws as much power as on random rows. A prime, so that a wrong address shows.
_DISTINCT_ROWS = 257


def drawn_rows(rows: int, columns: int, seed: int) -> torch.Tensor:
    """On the CPU: those that are distinct."""
    return torch.randn(min(rows, _DISTINCT_ROWS), columns, generator=seeded(seed))


def repeated_rows(distinct: torch.Tensor, rows: int, device: torch.device) -> torch.Tensor:
    # As bytes, since not every device can index float8.
    as_bytes = distinct.contiguous().view(torch.uint8).to(device)
    return as_bytes.index_select(0, torch.arange(rows, device=device) % len(distinct)).view(distinct.dtype)


def error_of_product(left: torch.Tensor, right: torch.Tensor, product: torch.Tensor) -> float:
    """That of its worst row or column. `left` and `right` have only the distinct rows and columns.

    So the exact product repeats too, and the CPU works it out in fp64, apart from the device under test.
    """
    exact = (left.double() @ right.double()).float()
    exact = repeated_rows(repeated_rows(exact.T, product.shape[1], product.device).T, len(product), product.device)
    difference = product.float() - exact
    errors = torch.cat([difference.norm(dim=side) / exact.norm(dim=side).mean() for side in (0, 1)])
    return float(errors.nan_to_num(LARGEST_ERROR, LARGEST_ERROR).max())
