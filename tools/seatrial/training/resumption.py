# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Which checkpoint a start goes on from."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seatrial.base.console import some
from seatrial.base.errors import UsageError
from seatrial.distributed.runtime import from_rank_zero, reduced, world
from seatrial.training.checkpoint_files import is_checkpoint, steps_in
from seatrial.training.checkpointer import Checkpointer
from seatrial.training.lifecycle import Lifecycle


def load_newest(run: Lifecycle, checkpointer: Checkpointer, source: str | Path | None) -> dict[str, Any]:
    """The saved state, or nothing."""
    is_own_folder = not source or from_rank_zero(os.path.realpath(source) == os.path.realpath(checkpointer.folder))
    path = checkpointer.latest() if is_own_folder else _choose(run, checkpointer, Path(source or ""))
    run.before_training.append(checkpointer.leave_other_lines)
    if path is None:
        require_nothing_lost(checkpointer)
        if source:
            run.say(f"No complete checkpoint in {source}: starting fresh")
        return {}
    state = checkpointer.load(path) or {}
    run.say(f"Resuming from {path}, after step {state['step']}")
    return state


def require_nothing_lost(checkpointer: Checkpointer) -> None:
    """A collective, when `latest` has found none. Starting again from step 1 is for the user to decide."""
    folder = checkpointer.folder
    if not _on_any_host(lambda: any(map(is_checkpoint, steps_in(folder).values()))):
        return
    if checkpointer.shared:
        raise UsageError(
            f"{folder} has checkpoints, and none is sound on every host. They are left as they are. To start afresh,"
            " move them away or name another folder."
        )
    raise UsageError(
        f"the hosts do not share {folder}, and have no whole checkpoint between them ({some(checkpointer.defects, 1)})."
        " A host that is lost takes its shards along. All is left as it is. Start on the hosts that saved it, or afresh"
        " in another folder. A run outlives its hosts in a shared folder, on Kubernetes by `seatrial render --claim`."
    )


def _on_any_host(holds: Callable[[], bool]) -> bool:
    return reduced(any, world().local_rank == 0 and holds())


def _choose(run: Lifecycle, checkpointer: Checkpointer, source: Path) -> Path:
    """A job's own later checkpoints outrank those that it began from. Those of any other line do not."""
    line, is_pinned = from_rank_zero(os.path.realpath(source)), _on_any_host(lambda: is_checkpoint(source))
    named = checkpointer.latest(source)
    own = None if is_pinned and not run.restarted else checkpointer.latest()
    # Release 0.1.0 recorded no line, and took a restart's checkpoints for its own.
    descends = bool(own and checkpointer.state_of(own).get("line", line if run.restarted else None) == line)
    if named and own and descends and not is_pinned:
        named = max(own, named, key=lambda each: checkpointer.state_of(each)["step"])
    if not (chosen := own if descends and (is_pinned or not named) else named):
        exists = _on_any_host(source.exists)
        raise UsageError(
            f"{source} {'has no sound checkpoint' if exists else 'does not exist'}, so there is nothing to resume from."
            " Correct the path, or leave it out to start afresh."
        )
    checkpointer.line = line
    return chosen
