"""Timings as tables: kernel against kernel on one machine, and machine against machine."""

import itertools
import re
from collections.abc import Iterator
from statistics import median
from typing import Any

import pandas as pd

from rope_bench._devices import EVENT_TIMER, GRAPH_TIMER
from rope_bench._reports import speed
from rope_bench._reports.accuracy import cause_of, that_ran
from rope_bench._reports.merged import plain_name
from rope_bench._reports.table import Cell, Group, Table, Tone, legend
from rope_bench._reports.text import ABSENT, STATUS_WORDS, joined, measure, one_line
from rope_bench._results.reading import grouped_by
from rope_bench._wording import axis_setting

_BASELINE = "baseline"
_NOTE_CAPTIONS = {
    "noisy": "the samples did not settle within the time limit.",
    "throttled": "the device's clock dropped while it was timed.",
    "above ceiling": "much faster than a copy of the same bytes, so suspect, and not ranked.",
    "launch gaps": "it cannot run in a graph, so the time includes gaps between launches.",
}
_CACHE_CAPTIONS = {
    "model": "what the kernel adds to a layer of a model, with the caches as they would be there.",
    "cold": "the data starts in memory, not in a cache.",
    "warm": "the data may still be in a cache from the call before.",
    "between": "cold, and between two other kernels as in a model; the time is what it adds.",
    speed.EARLIER: "an earlier release timed it, and on a GPU let a launch overlap its own next one. "
    "Such times are never set against today's.",
}
_SOURCE_CAPTIONS = {
    "source=angles": "it computes the cosines and sines itself.",
    "source=table": "it reads the cosines and sines from a table with a row for each token.",
    "source=position-table": "it looks the cosines and sines up by position id.",
}
_MIXED_TIMERS = "Each kernel and its copy share a timer; short times by different timers do not compare."
_HOST_CAPTION = "host: how long the caller waits; the device may go on working after that."
_COPY_CAPTION = (
    "of copy speed: against a copy of as many bytes, timed anew for each row; 100% is about the best."
)
_PAST_THE_COPY = (
    "Over 100%: a kernel can beat the copy by starting early on a GPU, or by working in place in a cache or "
    "on a CPU."
)
_FLOOR_NOTE = "the least launch"
_FLOOR_CAPTION = (
    "floor: a launch that moves a single number, timed in the same way. For few tokens it says more than "
    "the copy does."
)
_WORKLOADS_SHOWN = 300


def throughput_tables(rows: pd.DataFrame) -> list[Table]:
    tables = []
    for _, own in speed.machines(rows):
        ran = that_ran(own)
        lines = itertools.islice(speed.workload_lines(ran), _WORKLOADS_SHOWN)
        groups = [Group(heading, _throughput_lines(line)) for heading, line in lines]
        columns = ["kernel", "time µs", "GB/s", "of copy speed", "host µs", "notes"]
        captions = _captions_for(groups)
        if timers := list(speed.timed(ran)["timer"].unique()):
            time = f"time: the median for one call, by {' or '.join(timers)}."
            captions[:0] = [f"{time} {_MIXED_TIMERS}" if len(timers) > 1 else time, _HOST_CAPTION]
        title = f"Speed on {' and '.join(ran['device'].unique())}"
        tables.append(Table(title, columns, "<>>>><", groups, captions))
    return tables


def _throughput_lines(rows: list[Any]) -> list[list[Cell]]:
    lines = []
    for row, form, praise in zip(rows, _forms_of(rows), _praise(rows), strict=True):
        name = Cell(plain_name(row.label, row.device))
        if speed.is_timed(row):
            note = _note_cell(row, form, praise)
            lines.append([name, *_number_cells(row), Cell(measure(row.host_us)), note])
        else:
            cause = cause_of(row)
            why = one_line(row.reason, 60) if cause in ("", "unknown") else cause
            words = joined(STATUS_WORDS[row.status], why, by=": ")
            failure = Cell(words, "warn" if row.status == "xfail" else "bad")
            lines.append([name, *[Cell(ABSENT, "muted")] * 4, failure])
    return [*lines, *_floor_lines(rows)]


def _floor_lines(rows: list[Any]) -> Iterator[list[Cell]]:
    """One for each timer."""
    floors: dict[str, list[float]] = {}
    for row in rows:
        if speed.is_timed(row) and row.floor_us > 0:
            # A kernel that cannot run in a graph has the copy and the floor of those that can.
            floors.setdefault(GRAPH_TIMER if row.timer == EVENT_TIMER else row.timer, []).append(row.floor_us)
    for timer, times in floors.items():
        note = f"{_FLOOR_NOTE}, by {timer}" if len(floors) > 1 else _FLOOR_NOTE
        yield [Cell(text, "muted") for text in ("floor", measure(median(times)), *[ABSENT] * 3, note)]


def _praise(rows: list[Any]) -> list[str]:
    leading = speed.leaders(rows) if sum(map(speed.is_timed, rows)) > 1 else []
    word = "fastest" if len(leading) == 1 else "joint fastest"
    return [word if any(row is leader for leader in leading) else "" for row in rows]


def hardware_table(rows: pd.DataFrame, *, every_backend: bool = False) -> Table | None:
    """The workloads that were timed on more than one machine, with each machine's fastest backend."""
    by_machine = speed.machines(speed.timed(rows))
    if len(by_machine) < 2:
        return None
    machine_of = {run: device for device, own in by_machine for run in own["run"].unique()}
    groups = []
    for heading, line in speed.workload_lines(speed.timed(rows)):
        ran = grouped_by(line, lambda row: machine_of[row.run])
        rivals = [ran[name] for name, _ in by_machine if name in ran]
        if len(rivals) < 2:
            continue
        shown = [row for own in rivals for row in (own if every_backend else [speed.fastest(own) or own[0]])]
        baseline = speed.fastest(rivals[0]) or speed.fastest(shown)
        groups.append(Group(heading, _hardware_lines(shown, baseline)))
        if len(groups) == _WORKLOADS_SHOWN:
            break
    kernel = "kernel" if every_backend else "fastest kernel"
    columns = ["device", kernel, "time µs", "GB/s", "of copy speed", "speed ÷ baseline", "notes"]
    captions = [_baseline_caption(groups), *_captions_for(groups)]
    return Table("Hardware comparison", columns, "<<>>>><", groups, captions)


def _baseline_caption(groups: list[Group]) -> str:
    devices = dict.fromkeys(
        row[0].text for group in groups for row in group.rows if row[-2].text == _BASELINE
    )
    named = ", or where that has no time, on ".join(devices) or "a device"
    return f"speed ÷ baseline: 2× is twice as fast. The baseline is the fastest kernel on {named}."


def _hardware_lines(rows: list[Any], baseline: Any) -> list[list[Cell]]:
    """Only the speed has a bar: each device has its own copy, so shares of it do not rank devices."""
    lines, best = [], speed.fastest(rows)
    for row, form in zip(rows, _forms_of(rows), strict=True):
        lead = Cell(ABSENT)
        if not row.above_ceiling:
            text = _BASELINE if row is baseline else f"{measure(baseline.time_us / row.time_us)}×"
            lead = Cell(text, share=best.time_us / row.time_us)
        numbers = [cell._replace(share=None) for cell in _number_cells(row)]
        lines.append([Cell(row.device), Cell(row.backend), *numbers, lead, _note_cell(row, form)])
    return lines


def _forms_of(rows: list[Any]) -> list[str]:
    """For each row, how its case differs from the form that most of the others ran."""
    forms: list[list[str]] = [[] for _ in rows]
    for axis in speed.differing_axes(rows):
        values = [getattr(row, axis) for row in rows]
        usual = max(values, key=values.count)
        for form, value in zip(forms, values, strict=True):
            if value != usual or 2 * values.count(usual) <= len(values):
                form.append(axis_setting(axis, value))
    return [" ".join(form) for form in forms]


def _number_cells(row: Any) -> list[Cell]:
    share = Cell(ABSENT)
    if row.copy_ratio >= 0:
        tone: Tone = "warn" if row.above_ceiling else "plain"
        share = Cell(speed.copy_share(row.copy_ratio), tone, share=row.copy_ratio)
    return [Cell(measure(row.time_us)), Cell(measure(row.gbps)), share]


def _note_cell(row: Any, form: str, praise: str = "") -> Cell:
    flags = speed.timing_flags(row)
    return Cell(joined(praise, *flags, form), "warn" if flags else "good" if praise else "muted")


def _captions_for(groups: list[Group]) -> list[str]:
    rows = [row for group in groups for row in group.rows]
    notes = {note for row in rows for note in row[-1].text.split(", ")}
    parts = {part for group in groups for part in group.heading.split(", ")}
    modes = {word for word in _CACHE_CAPTIONS for part in parts if re.fullmatch(rf"{word}( \w+=.*)?", part)}
    captions = [_COPY_CAPTION, *legend(_CACHE_CAPTIONS, modes)]
    if _FLOOR_NOTE in notes:
        captions.append(_FLOOR_CAPTION)
    if any((cell.share or 0) > 1 for row in rows for cell in row):
        captions.append(_PAST_THE_COPY)
    if any("+" in part for part in parts):
        captions.append("Two numbers of heads are those of q and of k.")
    captions += legend(_NOTE_CAPTIONS, notes)
    if any(note.partition("=")[0] in speed.OTHER_AXES for note in notes):
        captions.append(
            "A note with = says how this kernel's task differs from the others' on that workload."
        )
    captions += legend(_SOURCE_CAPTIONS, " ".join(notes).split())
    if len(groups) == _WORKLOADS_SHOWN:
        captions.append(f"Only the first {len(groups)} workloads are shown; the CSV export holds them all.")
    return captions
