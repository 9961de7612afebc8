# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""How long training waits for a save: ours, and torch's synchronous one of the same state."""

import gc
import json
import time

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import seatrial
from seatrial.distributed.layout import Layout
from seatrial.models.build import initialise, sharded_model
from seatrial.spec.preset import find_preset


def timed(save, *arguments, **options):
    # A full collection takes longer than the stall. Left to chance, one save's garbage is charged to the next.
    gc.collect()
    torch.distributed.barrier()
    began = time.perf_counter()
    save(*arguments, **options)
    return time.perf_counter() - began


rank = seatrial.setup_torch("cpu")
model = sharded_model(find_preset("small").model, Layout(shards=2))
initialise(model, 0, seatrial.world().device)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
checkpointer, seconds = seatrial.Checkpointer("ours", model, optimizer, keep=1), {}
for step in (1, 2):  # The second is reported, as in a long run.
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    seconds = {
        "synchronous": timed(dcp.save, state, checkpoint_id="synchronous"),
        "ours": timed(checkpointer.save, step),
    }
    checkpointer.wait()
if rank == 0:
    print(json.dumps(seconds))
