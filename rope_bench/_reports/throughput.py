"""Throughput on one machine, backend against backend."""

import itertools
from typing import Any

import pandas as pd

from rope_bench._reports.accuracy import that_ran
from rope_bench._reports.speed import (
    WORKLOADS_SHOWN,
    captions_for,
    fastest,
    forms_of,
    is_timed,
    machines,
    note_cell,
    number_cells,
    timed,
    workload_lines,
)
from rope_bench._reports.table import Cell, Group, Table
from rope_bench._reports.text import ABSENT, measure, one_line

_AS_FAST = 1.004  # one kernel differs by nearly this much from one process to the next


def throughput_tables(rows: pd.DataFrame) -> list[Table]:
    tables = []
    for _, own in machines(rows):
        ran = that_ran(own)
        lines = itertools.islice(workload_lines(ran), WORKLOADS_SHOWN)
        groups = [Group(heading, _throughput_lines(line)) for heading, line in lines]
        columns = ["backend", "time µs", "GB/s", "of copy", "host µs", "notes"]
        captions = captions_for(groups)
        if timers := ", ".join(timed(ran)["timer"].unique()):
            captions.insert(1, f"Timed by {timers}. Times are medians.")
        title = f"Throughput on {' and '.join(ran['device'].unique())}"
        tables.append(Table(title, columns, "<>>>><", groups, captions))
    return tables


def _throughput_lines(rows: list[Any]) -> list[list[Cell]]:
    lines = []
    for row, form, praise in zip(rows, forms_of(rows), _praise(rows), strict=True):
        name = Cell(row.label.removesuffix(f" ({row.device})"))
        if is_timed(row):
            note = note_cell(row, form, praise)
            lines.append([name, *number_cells(row), Cell(measure(row.host_us)), note])
        else:
            why = (
                row.cause
                if isinstance(row.cause, str) and row.cause != "unknown"
                else one_line(row.reason, 60)
            )
            failure = Cell(
                f"{row.status}: {why}" if why else row.status, "warn" if row.status == "xfail" else "bad"
            )
            lines.append([name, *[Cell(ABSENT, "muted")] * 4, failure])
    return lines


def _praise(rows: list[Any]) -> list[str]:
    """Times whose confidence intervals overlap, or nearly, share the first place."""
    best = fastest(rows)
    if best is None or sum(map(is_timed, rows)) < 2:
        return [""] * len(rows)
    leads = [
        row is best or (not row.above_ceiling and row.time_low_us <= _AS_FAST * best.time_high_us)
        for row in rows
    ]
    return [("fastest" if sum(leads) == 1 else "joint fastest") * lead for lead in leads]
