"""Timings as tables: kernel against kernel on one machine, and machine against machine."""

from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import Any

import pandas as pd

from rope_bench._devices import EVENT_TIMER, GRAPH_TIMER
from rope_bench._reports import speed
from rope_bench._reports.accuracy import cause_of, that_ran
from rope_bench._reports.hardware import devices_of
from rope_bench._reports.merged import plain_name
from rope_bench._reports.table import Cell, Group, Table, Tone, legend
from rope_bench._reports.text import ABSENT, STATUS_WORDS, joined, measure, one_line
from rope_bench._reports.work import differences, extra_launch
from rope_bench._results.records import METHOD

_NOTE_CAPTIONS = {
    "noisy": "the samples did not settle within the time limit.",
    "throttled": "the device's clock dropped while it was timed.",
    "above ceiling": "much faster than a copy of the same bytes, so suspect, and not ranked.",
    "launch gaps": "it cannot run in a graph, so the time includes gaps between launches.",
}
_MODE_CAPTIONS = {
    "model": "A time is what the kernel adds to a layer of a model, with the caches as they would be there.",
    "cold": "--cache cold: the data starts in memory, not in a cache.",
    "warm": "--cache warm: the data may still be in a cache from the call before.",
    "between": "--cache between: cold, and between two other kernels; the time is what it adds.",
}
_EARLIER_CAPTION = (
    f"{speed.EARLIER}: an earlier release timed it, and on a GPU let a launch overlap its own next one. "
    "Such times are never set against today's."
)
_MIXED_TIMERS = "Each kernel and its copy share a timer; short times by different timers do not compare."
_HOST_CAPTION = "host: how long the caller waits; the device may go on working after that."
_COPY_CAPTION = (
    "of copy speed: against a copy of as many bytes, timed anew for each row; 100% is about the best."
)
_PAST_THE_COPY = (
    "Over 100%: a kernel can beat the copy by starting early on a GPU, or by working in place in a cache or "
    "on a CPU."
)
_WORK_CAPTION = "The notes say how a kernel's work differs from"
_FLOOR_NOTE = "an almost empty kernel"
_FLOOR_CAPTION = (
    "floor: a launch that moves a single number, timed in the same way. For few tokens it says more than "
    "the copy does."
)
_WORKLOADS_SHOWN = 300


def throughput_tables(rows: pd.DataFrame) -> list[Table]:
    return [_throughput_table(that_ran(own)) for _, own in speed.machines(rows)]


def _throughput_table(ran: pd.DataFrame) -> Table:
    """The reference is the first of the kernels that timed the most workloads. One kernel needs none."""
    lines = speed.workload_lines(ran)[:_WORKLOADS_SHOWN]
    shown = [row for _, line in lines for row in line]
    timings = Counter(row.label for row in shown if speed.is_ranked(row))
    kernels = list(ran["label"].unique())
    reference = max(kernels, key=timings.__getitem__) if len(kernels) > 1 else None
    groups = [Group(heading, _throughput_lines(line, reference)) for heading, line in lines]
    columns = ["kernel", "time µs", "GB/s", "of copy speed", "host µs", "notes"]
    captions = []
    if reference:
        columns.insert(2, "speed ÷ reference")
        name = next(plain_name(row.label, row.device) for row in shown if row.label == reference)
        captions.append(f"The reference is {name}: 2× is twice as fast. {_WORK_CAPTION} the reference's.")
    if timers := list(speed.timed(ran)["timer"].unique()):
        time = f"time: the median for one call, by {' or '.join(timers)}."
        captions += [f"{time} {_MIXED_TIMERS}" if len(timers) > 1 else time, _HOST_CAPTION]
    if any(row.floor_us > 0 for row in shown):
        captions.append(_FLOOR_CAPTION)
    title, align = f"Speed on {' and '.join(ran['device'].unique())}", f"<{'>' * (len(columns) - 2)}<"
    return Table(title, columns, align, groups, captions + _captions_for(shown, groups))


def _throughput_lines(rows: list[Any], reference: str | None) -> list[list[Cell]]:
    base = next((row for row in rows if row.label == reference and speed.is_ranked(row)), None)
    lines = []
    for row, praise in zip(rows, _praise(rows), strict=True):
        if speed.is_timed(row):
            time, *rates = _number_cells(row)
            lead = [_lead_cell(row, base, "reference")] if reference else []
            cells = [time, *lead, *rates, Cell(measure(row.host_us)), _note_cell(row, base, rows, praise)]
        else:
            cause = cause_of(row)
            why = one_line(row.reason, 60) if cause in ("", "unknown") else cause
            words = joined(STATUS_WORDS[row.status], why, by=": ")
            failure = Cell(words, "warn" if row.status == "xfail" else "bad")
            cells = [*[Cell(ABSENT, "muted")] * (5 if reference else 4), failure]
        lines.append([Cell(plain_name(row.label, row.device)), *cells])
    return [*lines, *_floor_lines(rows, len(lines[0]))]


def _floor_lines(rows: list[Any], width: int) -> Iterator[list[Cell]]:
    """One for each timer."""
    floors: dict[str, list[float]] = {}
    for row in rows:
        if speed.is_timed(row) and row.floor_us > 0:
            # A kernel that cannot run in a graph has the copy and the floor of those that can.
            floors.setdefault(GRAPH_TIMER if row.timer == EVENT_TIMER else row.timer, []).append(row.floor_us)
    for timer, times in floors.items():
        note = f"{_FLOOR_NOTE}, by {timer}" if len(floors) > 1 else _FLOOR_NOTE
        yield [
            Cell(text, "muted") for text in ("floor", measure(median(times)), *[ABSENT] * (width - 3), note)
        ]


def _praise(rows: list[Any]) -> list[str]:
    leading = speed.leaders(rows) if sum(map(speed.is_timed, rows)) > 1 else []
    word = "fastest" if len(leading) == 1 else "joint fastest"
    return [word if any(row is leader for leader in leading) else "" for row in rows]


def hardware_table(rows: pd.DataFrame, *, every_backend: bool = False) -> Table | None:
    """The workloads that were timed on more than one device, with each device's fastest backend."""
    if not (devices := devices_of(rows)):
        return None
    baseline, groups, shown = devices.baseline, [], []
    for workload in devices.shared[:_WORKLOADS_SHOWN]:
        line = [
            row
            for name in dict.fromkeys((baseline, *workload.rows))
            for row in workload.rows.get(name, ())
            if row is workload.best(name) or (every_backend and speed.is_timed(row))
        ]
        groups.append(Group(workload.heading, _hardware_lines(line, workload.best(baseline))))
        shown += line
    kernel = "kernel" if every_backend else "fastest kernel"
    columns = ["device", kernel, "time µs", "speed ÷ baseline", "GB/s", "of its copy speed", "notes"]
    lead = f"The baseline is the fastest kernel on {baseline}: 2× is twice as fast."
    captions = [f"{lead} {_WORK_CAPTION} the baseline's.", *_captions_for(shown, groups)]
    return Table("Hardware comparison", columns, "<<>>>><", groups, captions)


def _hardware_lines(rows: list[Any], base: Any) -> list[list[Cell]]:
    """Only the speed has a bar: each device has its own copy, so shares of it do not rank devices."""
    lines, best = [], speed.fastest(rows)
    for row in rows:
        lead = _lead_cell(row, base, "baseline")
        if not row.above_ceiling:
            lead = lead._replace(share=best.time_us / row.time_us)
        time, *rates = (cell._replace(share=None) for cell in _number_cells(row))
        names = Cell(row.device), Cell(plain_name(row.label, row.device))
        lines.append([*names, time, lead, *rates, _note_cell(row, base, rows)])
    return lines


def _lead_cell(row: Any, base: Any, name: str) -> Cell:
    if base is None or row.above_ceiling:
        return Cell(ABSENT, "muted")
    return Cell(name, "muted") if row is base else Cell(f"{measure(base.time_us / row.time_us)}×")


def _number_cells(row: Any) -> list[Cell]:
    share = Cell(ABSENT)
    if row.copy_ratio >= 0:
        tone: Tone = "warn" if row.above_ceiling else "plain"
        share = Cell(speed.copy_share(row.copy_ratio), tone, share=row.copy_ratio)
    return [Cell(measure(row.time_us)), Cell(measure(row.gbps)), share]


def _note_cell(row: Any, base: Any, line: list[Any], praise: str = "") -> Cell:
    """Where the line has no base, each row says what it does in all that they differ in."""
    flags = speed.timing_flags(row)
    work = [*extra_launch(row), *differences(row, [base] if base else list(filter(speed.is_timed, line)))]
    return Cell(joined(praise, *flags), "warn" if flags else "good", "; ".join(work))


def _captions_for(rows: list[Any], groups: list[Group]) -> list[str]:
    timings = list(filter(speed.is_timed, rows))
    captions = [_COPY_CAPTION, *dict.fromkeys(filter(None, (_MODE_CAPTIONS.get(row.cache) for row in rows)))]
    if any(row.method != METHOD for row in rows):
        captions.append(_EARLIER_CAPTION)
    if any(row.copy_ratio > 1 for row in timings):
        captions.append(_PAST_THE_COPY)
    if any(row.k_heads for row in rows):
        captions.append("Two numbers of heads are those of q and of k.")
    captions += legend(_NOTE_CAPTIONS, {flag for row in timings for flag in speed.timing_flags(row)})
    if len(groups) == _WORKLOADS_SHOWN:
        captions.append(f"Only the first {len(groups)} workloads are shown; the CSV export holds them all.")
    return captions
