# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Tables of text, with their headings first, for the terminal, Markdown and the page alike."""

import re
from typing import Any

from seatrial.base.console import printable, size_text
from seatrial.base.secrets import redact_all
from seatrial.results.report.runs import RunView

Table = list[list[str]]
Section = tuple[str, Table]
"""With its title. One that has only headings is not shown."""


def overview(runs: list[RunView]) -> Table:
    table = [["run", "case", "verdict", "ranks", "step", "loss", "samples/s", "tokens/s", "MFU", "memory"]]
    for run in runs:
        last = run.digest.last
        rates = (_cell(run.median(name), ",.0f") for name in ("samples_per_second", "tokens_per_second"))
        where = [run.name, run.result.case, run.verdict, _cell(run.result.topology.get("world_size"))]
        table.append(
            [
                *where,
                _cell(last.get("step")),
                _cell(last.get("loss"), ".4f"),
                *rates,
                _cell(run.median("mfu"), ".1%"),
                _memory(last),
            ]
        )
    filled = (column for column in zip(*table, strict=True) if set(column[1:]) != {"-"})
    return [list(row) for row in zip(*filled, strict=True)]


def checks_table(run: RunView) -> Table:
    rows = [[check.status, check.name, check.detail, ", ".join(check.hosts)] for check in run.result.checks]
    return [["status", "check", "detail", "hosts"], *rows]


def attempts_table(run: RunView) -> Table:
    table = [["attempt", "hosts", "seconds", "cause", "blamed", "seconds lost", "then"]]
    for each in run.result.attempts:
        when = [str(each["attempt"]), ", ".join(each["hosts"]), _cell(each["seconds"], ".0f")]
        table.append(
            [
                *when,
                each["cause"] or "finished",
                ", ".join(each["blamed_hosts"]),
                _cell(each["lost_seconds"], ".0f"),
                each["next"],
            ]
        )
    return table


def settings_table(runs: list[RunView]) -> Table:
    results = [run.result for run in runs]
    settings = [
        {"started": each.started, "ended": each.ended} | each.topology | each.versions | redact_all(each.config)
        for each in results
    ]
    names = dict.fromkeys(name for each in settings for name, value in each.items() if value is not None)
    return [
        ["", *(run.name for run in runs)],
        *([name, *(_cell(each.get(name)) for each in settings)] for name in names),
    ]


def markdown(table: Table) -> str:
    rows = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "".join("| " + " | ".join(map(_as_markdown, row)) + " |\n" for row in rows)


def _as_markdown(cell: str) -> str:
    return re.sub(r"[\\|<>\[\]`*&]", lambda found: f"\\{found[0]}", " ".join(printable(cell).split()))


def _cell(value: Any, form: str = "") -> str:
    return "-" if value is None else ", ".join(map(str, value)) if isinstance(value, list) else format(value, form)


def _memory(row: dict[str, Any]) -> str:
    return size_text(row["peak_memory_bytes"]) if row.get("peak_memory_bytes") else "-"
