# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""The checks, one to a module or folder. Each says what `seatrial.probes` is to measure, and judges the readings."""

from seatrial.acceptance.checks import (
    checkpoint,
    collectives,
    compute,
    copies,
    fabric,
    health,
    inside,
    links,
    overlap,
    parity,
    patterns,
    placement,
    reach,
    recovery,
    site,
    storage,
    training,
)
from seatrial.acceptance.checks.procedure import Phase

PROCEDURES = {
    each.name: each
    for each in (
        reach.REACH,
        site.SITE,
        patterns.PATTERNS,
        copies.COPIES,
        inside.INSIDE,
        collectives.COLLECTIVES,
        fabric.FABRIC,
        links.LINKS,
        storage.STORAGE,
        compute.COMPUTE,
        overlap.OVERLAP,
        placement.PLACEMENT,
        parity.DDP,
        parity.FSDP,
        parity.TP,
        parity.CP,
        parity.EP,
        parity.BF16,
        training.TRAINING,
        parity.PIPELINE,
        checkpoint.CHECKPOINT,
        health.HEALTH,
        recovery.RECOVERY,
    )
}
"""In the order of `seatrial test`. `seatrial accept` keeps it within each phase."""
ACCEPTANCE = [name for name, each in PROCEDURES.items() if each.phase is not Phase.LAUNCHES and not each.needs_flag]
