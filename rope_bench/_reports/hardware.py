"""The comparison of several machines."""

from typing import Any

import pandas as pd

from rope_bench._reports.speed import (
    WORKLOADS_SHOWN,
    captions_for,
    fastest,
    forms_of,
    machines,
    note_cell,
    number_cells,
    timed,
    workload_lines,
)
from rope_bench._reports.table import Cell, Group, Table
from rope_bench._reports.text import ABSENT, measure


def hardware_table(rows: pd.DataFrame, *, every_backend: bool = False) -> Table:
    """The workloads that were timed on more than one machine, with each machine's fastest backend."""
    by_machine = machines(timed(rows))
    machine_of = {run: device for device, own in by_machine for run in own["run"].unique()}
    groups = []
    for heading, line in workload_lines(timed(rows)) if len(by_machine) > 1 else ():
        rivals = [
            own for name, _ in by_machine if (own := [row for row in line if machine_of[row.run] == name])
        ]
        if len(rivals) < 2:
            continue
        shown = [row for own in rivals for row in (own if every_backend else [fastest(own) or own[0]])]
        groups.append(Group(heading, _hardware_lines(shown, fastest(rivals[0]) or fastest(shown))))
        if len(groups) == WORKLOADS_SHOWN:
            break
    columns = ["device", "backend", "time µs", "GB/s", "of copy", "speed", "notes"]
    captions = [*captions_for(groups), "speed: against the fastest backend on the first device."]
    return Table("Hardware comparison", columns, "<<>>>><", groups, captions)


def _hardware_lines(rows: list[Any], baseline: Any) -> list[list[Cell]]:
    lines = []
    for row, form in zip(rows, forms_of(rows), strict=True):
        speed = ABSENT if row.above_ceiling else f"{measure(baseline.time_us / row.time_us)}×"
        lines.append(
            [Cell(row.device), Cell(row.backend), *number_cells(row), Cell(speed), note_cell(row, form)]
        )
    return lines
