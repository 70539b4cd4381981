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

_BASELINE = "baseline"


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
    kernel = "kernel" if every_backend else "fastest kernel"
    columns = ["device", kernel, "time µs", "GB/s", "of copy speed", "speed ÷ baseline", "notes"]
    captions = [_baseline_caption(groups), *captions_for(groups)]
    return Table("Hardware comparison", columns, "<<>>>><", groups, captions)


def _baseline_caption(groups: list[Group]) -> str:
    devices = dict.fromkeys(
        row[0].text for group in groups for row in group.rows if row[-2].text == _BASELINE
    )
    named = ", or where that has no time, on ".join(devices)
    return (
        f"speed ÷ baseline: 2× is twice as fast. The baseline is the fastest kernel on {named or 'a device'}."
    )


def _hardware_lines(rows: list[Any], baseline: Any) -> list[list[Cell]]:
    """Only the speed has a bar: each device has its own copy, so shares of it do not rank devices."""
    lines, best = [], fastest(rows)
    for row, form in zip(rows, forms_of(rows), strict=True):
        speed = Cell(ABSENT)
        if not row.above_ceiling:
            text = _BASELINE if row is baseline else f"{measure(baseline.time_us / row.time_us)}×"
            speed = Cell(text, share=best.time_us / row.time_us)
        numbers = [cell._replace(share=None) for cell in number_cells(row)]
        lines.append([Cell(row.device), Cell(row.backend), *numbers, speed, note_cell(row, form)])
    return lines
