"""A comparison of two runs, on a terminal."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import pandas as pd
from rich.console import Console

from rope_bench._reports.accuracy import cause_of, that_ran
from rope_bench._reports.compare import Comparison
from rope_bench._reports.console import STYLES, print_table, say, say_line
from rope_bench._reports.significance import Change
from rope_bench._reports.speed import timing_flags, workload_name
from rope_bench._reports.table import Cell, Group, Table, Tone, tone_of
from rope_bench._reports.text import ABSENT, error_size, joined, measure, one_line, percent_change
from rope_bench._results.reading import grouped_by
from rope_bench._results.records import FAILING

_CASES_LISTED = 20
_TIMINGS_LISTED = 400
_TONES: dict[str, Tone] = {"slower": "bad", "faster": "good", "same": "plain", "too noisy": "warn"}


def print_comparison(console: Console, comparison: Comparison) -> None:
    for age, run in (("old", comparison.old), ("new", comparison.new)):
        devices = " and ".join(that_ran(run.rows)["device"].unique())
        say(console, one_line(joined(f"{age}: {run.name}", run.header.started, devices)))
    grown = comparison.grown_errors
    growth = (grown["max_abs_error"] / grown["max_abs_error_old"]).sort_values(ascending=False, kind="stable")
    failures = "New failures"
    if (comparison.new_failures["status"] == "unsupported").any():
        failures += ", and passes that are now unsupported"
    for table in (
        _listing("Only in the old run", comparison.only_old, _status),
        _listing("Only in the new run", comparison.only_new, _status),
        _listing("Other changes of status", comparison.other_statuses, _status_change),
        _listing("Grown errors that still pass", grown.loc[growth.index], _growth),
        _timing_table(comparison),
        comparison.hardware,
        _listing(failures, comparison.new_failures, _status_change),
        _listing("Failures of cases that only the new run has", comparison.added_failures, _failure),
    ):
        print_table(console, table)
    console.print()
    for line in comparison.leads:
        say(console, line)
    for remark in (*comparison.remarks, *comparison.missing, *comparison.retreats):
        say_line(console, one_line(remark), "yellow")
    say_line(console, comparison.headline, f"bold {STYLES[tone_of(comparison.exit_status)]}")


def _listing(title: str, rows: pd.DataFrame, describe: Callable[[Any], Cell]) -> Table:
    # Failures first, then each backend in turn.
    order = pd.DataFrame({"fine": ~rows["status"].isin(FAILING), "turn": rows.groupby("backend").cumcount()})
    shown = rows[rows.index.isin(order.sort_values(["fine", "turn"], kind="stable").index[:_CASES_LISTED])]
    groups = [
        Group(str(backend), [[_case(row), describe(row)] for row in own.itertuples(index=False)])
        for backend, own in shown.groupby("backend", sort=False)
    ]
    captions = [f"… and {len(rows) - len(shown):,} more."] if len(rows) > len(shown) else []
    return Table(f"{title} ({len(rows):,})", ["case", "result"], "<<", groups, captions)


def _case(row: Any) -> Cell:
    return Cell(row.case, detail=f"{row.grid}, {row.cache}" if hasattr(row, "cache") else "")


def _status(row: Any) -> Cell:
    return Cell(row.status, "bad" if row.status in FAILING else "plain")


def _status_change(row: Any) -> Cell:
    return _failure(row, f"{row.status_old} → ")


def _failure(row: Any, lead: str = "") -> Cell:
    cause = f" ({row.cause})" if cause_of(row) else ""
    return Cell(f"{lead}{row.status}{cause}", _status(row).tone, one_line(row.reason, 100))


def _growth(row: Any) -> Cell:
    return Cell(f"{error_size(row.max_abs_error_old)} → {error_size(row.max_abs_error)}")


def _timing_table(comparison: Comparison) -> Table:
    timings = comparison.timings
    if len(timings) > _TIMINGS_LISTED:
        timings = sorted(timings, key=lambda timing: list(_TONES).index(timing[1].outcome))[:_TIMINGS_LISTED]
    in_order, groups = sorted(timings, key=lambda timing: timing[0].ordinal), []
    for heading, line in grouped_by(in_order, lambda timing: workload_name(timing[0])).items():
        counts = Counter(row.backend for row, _ in line)
        groups.append(Group(heading, [_timing(row, change, counts[row.backend] > 1) for row, change in line]))
    captions = [f"A change counts when its whole range lies beyond {100 * comparison.threshold:g}%."]
    if any(change.outcome == "too noisy" for _, change in timings):
        captions.append("too noisy: a change within the range cannot be told from noise, nor ruled out.")
    if left := len(comparison.timings) - len(timings):
        captions.append(f"… and {left:,} more.")
    columns = ["kernel", "old µs", "new µs", "change", "range", "result"]
    return Table("Timings", columns, "<>>>><", groups, captions)


def _timing(row: Any, change: Change, ambiguous: bool) -> list[Cell]:
    span = (
        ABSENT if math.isnan(change.low) else f"{percent_change(change.low)} to {percent_change(change.high)}"
    )
    flags = [flag for flag in timing_flags(row) if flag != "noisy" or change.outcome != "too noisy"]
    tone = "warn" if row.above_ceiling and change.outcome == "faster" else _TONES[change.outcome]
    return [
        Cell(row.backend, detail=row.case.rpartition("-")[2] if ambiguous else ""),
        Cell(measure(row.time_us_old)),
        Cell(measure(row.time_us)),
        Cell(percent_change(row.time_us / row.time_us_old) if row.time_us_old > 0 else ABSENT),
        Cell(span),
        Cell(change.outcome, tone, joined(change.remark, *flags)),
    ]
