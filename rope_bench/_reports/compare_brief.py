"""A comparison of two runs as a brief, and that brief on a terminal."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from rope_bench._reports.accuracy import cause_of
from rope_bench._reports.brief import Brief, Change
from rope_bench._reports.brief_terminal import print_findings, print_headline, print_notes
from rope_bench._reports.briefing import brief_of, finite
from rope_bench._reports.compare import Comparison
from rope_bench._reports.console import heading, say, say_item
from rope_bench._reports.merged import Merged
from rope_bench._reports.speed import timing_flags, workload_name
from rope_bench._reports.text import STATUS_WORDS, error_size, joined, measure, one_line, percent_change
from rope_bench._wording import counted

_CHANGES_SHOWN = 4
_NEW_FAILURE = "new failure"


def brief_of_comparison(comparison: Comparison, files: Sequence[Path] = ()) -> Brief:
    """Its kernels are those of the new run."""
    changes = [*_of_statuses(comparison), *_of_timings(comparison), *_of_errors(comparison.grown_errors)]
    return Brief(
        exit_status=comparison.exit_status,
        headline=comparison.headline,
        problems=[*comparison.retreats, *comparison.missing],
        notes=comparison.remarks,
        hardware=comparison.leads,
        kernels=brief_of(Merged([comparison.new], whole=False)).kernels,
        changes=sorted(changes, key=lambda change: not change.regression),
        files=list(map(str, files)),
    )


def _of_statuses(comparison: Comparison) -> Iterator[Change]:
    for rows, regression in (
        (comparison.new_failures, True),
        (comparison.added_failures.assign(status_old=""), True),
        (comparison.other_statuses, False),
    ):
        for _, own in rows.groupby(["backend", "status_old", "status", "cause"], dropna=False, sort=False):
            row: Any = next(own.itertuples())
            before = STATUS_WORDS.get(row.status_old, "not in the old run")
            now = STATUS_WORDS[row.status] + (f" ({row.cause})" if cause_of(row) else "")
            example = row.reason and f"for example, {one_line(row.reason, 200)}"
            kind = "no longer supported" if row.status == "unsupported" else _NEW_FAILURE
            yield Change(
                kernel=row.backend,
                kind=kind if regression else "other status",
                regression=regression,
                count=len(own),
                case=row.case,
                cause=cause_of(row),
                summary=joined(f"{counted(len(own), 'case')}, {before} → {now}", example, by="; "),
            )


def _of_timings(comparison: Comparison) -> Iterator[Change]:
    """The largest change first."""

    def size(row: Any) -> float:
        return max(row.time_us / row.time_us_old, row.time_us_old / row.time_us) if timed(row) else 1.0

    def timed(row: Any) -> bool:
        return bool(row.time_us > 0 and row.time_us_old > 0)

    for row, change in sorted(comparison.timings, key=lambda timing: -size(timing[0])):
        by = f" ({percent_change(row.time_us / row.time_us_old)})" if timed(row) else ""
        times = f"{measure(row.time_us_old)} → {measure(row.time_us)} µs{by} on {workload_name(row)}"
        yield Change(
            kernel=row.backend,
            kind=change.outcome,
            regression=change.outcome == "slower",
            case=row.case,
            summary=joined(times, change.remark, *timing_flags(row), by="; "),
            old_us=finite(row.time_us_old),
            new_us=finite(row.time_us),
        )


def _of_errors(grown: pd.DataFrame) -> Iterator[Change]:
    for _, own in grown.groupby("backend", sort=False):
        row: Any = own.iloc[(own["max_abs_error"] / own["max_abs_error_old"]).argmax()]
        sizes = f"{error_size(row.max_abs_error_old)} → {error_size(row.max_abs_error)}"
        yield Change(
            kernel=row.backend,
            kind="grown error",
            regression=False,
            count=len(own),
            case=row.case,
            summary=f"{counted(len(own), 'case')}, still passing; the steepest rise is {sizes}",
        )


def print_changes(console: Console, brief: Brief) -> None:
    print_headline(console, brief)
    changes = [change for change in brief.changes if change.kind not in ("same", "too noisy")]
    for title, regression in (("Regressions", True), ("Other changes", False)):
        if own := [change for change in changes if change.regression == regression]:
            heading(console, title)
        for change in own[:_CHANGES_SHOWN]:
            say_item(console, change.summary, f"{change.kernel}, {change.kind}: ", "bold")
        if rest := own[_CHANGES_SHOWN:]:
            say(console, f"and {len(rest):,} more", indent=2)
    broken = {(change.kernel, change.cause or "unknown") for change in changes if change.kind == _NEW_FAILURE}
    for kernel in brief.kernels:
        print_findings(console, kernel.name, [f for f in kernel.findings if (kernel.name, f.cause) in broken])
    noisy = sum(change.kind == "too noisy" for change in brief.changes)
    doubt = f"{counted(noisy, 'timing')} varied too much to show a change, or to rule one out"
    print_notes(console, [*brief.notes, doubt] if noisy else brief.notes)
