# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""TensorBoard's event files, in a folder for each run."""

import json
from pathlib import Path
from typing import Any

from seatrial.results.metrics import Row, numbers_in


class TensorboardTracker:
    name, url = "tensorboard", ""

    def __init__(self, folder: Path) -> None:
        self._folder, self.location = folder, str(folder)
        self._last_step: int | None = None

    def start(self, run_name: str, parameters: dict[str, Any], run_id: str | None) -> str:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(self._folder / (run_id or run_name)))
        self._write_text("config", json.dumps(parameters, default=str))
        return run_id or run_name

    def log(self, rows: list[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        if self._last_step is None:  # It makes TensorBoard drop the steps that a resumed run trains again.
            self._writer.add_event(Event(step=rows[0]["step"], session_log={"status": "START"}))
        for row in rows:
            numbers = numbers_in(row)
            step, when = int(numbers.pop("step")), numbers.pop("time")
            values = [{"tag": name, "simple_value": value} for name, value in numbers.items()]
            self._writer.add_event(Event(step=step, wall_time=when, summary={"value": values}))
            self._last_step = step
        self._writer.flush()

    def finish(self, verdict: str, model: Any) -> None:
        self._write_text("verdict", verdict)
        self._writer.close()

    def _write_text(self, tag: str, text: str) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.text.summary_v2 import text_pb

        # Indented, so that the Markdown shows it as it is.
        self._writer.add_event(Event(step=self._last_step or 0, summary=text_pb(tag, f"    {text}")))
