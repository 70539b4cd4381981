"""Stored runs, reduced to a brief."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from rope_bench._reports import accuracy, brief, speed
from rope_bench._reports.answers import answer_of
from rope_bench._reports.gaps import gaps_of
from rope_bench._reports.merged import Kernel, Merged
from rope_bench._reports.standings import Standing, summary_of
from rope_bench._reports.text import NUMBER, listed, one_line
from rope_bench._results.reading import StoredRun, group_shards, is_complete
from rope_bench._results.records import FAILING, KEY, SYMPTOM, FindingRecord, Symptom
from rope_bench._wording import counted

KEPT_DEFAULTS = "parameters that kept their defaults"
_STATUSES: dict[str, Any] = {"good": "passed", "bad": "failed", "warn": "incomplete"}
_REASONS_QUOTED, _LONGEST_REASON = 2, 200


def brief_of(merged: Merged, files: Sequence[Path] = ()) -> brief.Brief:
    whole = brief.Brief(
        exit_status=merged.verdict.exit_status,
        headline=merged.headline,
        problems=merged.verdict.problems,
        files=list(map(str, files)),
    )
    if merged.answers:
        whole.kernels = list(map(_recording, merged.files))
        return whole
    summary = summary_of(merged)
    whole.hardware, whole.choices, whole.advice = summary.hardware, summary.choices, summary.advice
    whole.notes = list(dict.fromkeys(_run_notes(merged)))
    whole.kernels = [_kernel(merged, *pair) for pair in zip(merged.kernels, summary.standings, strict=True)]
    return whole


def finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None


def _run_notes(merged: Merged) -> Iterator[str]:
    yield from (note.text for note in merged.notes if not note.backend)
    for shards in group_shards(merged.files):
        if len(shards) == 1 and not is_complete(shards):
            yield "this is shard {}/{} alone; `rope-bench report` judges all together".format(
                *shards[0].header.shard
            )
    for record in merged.backends:
        if record.unavailable and not record.named:
            yield f"{record.backend} cannot run here: {one_line(record.unavailable, _LONGEST_REASON)}"


def _kernel(merged: Merged, kernel: Kernel, standing: Standing) -> brief.Kernel:
    labels, device = {record.backend for record in kernel.records}, kernel.records[0].device
    rows = merged.rows[merged.rows["label"].isin(labels) & (merged.rows["device"] == device)]
    counts = _counts(rows)
    # A `verify` on one device and a `perf` on another share a label.
    findings = [_finding(f) for f in merged.findings if f.backend in labels and counts.failed]
    described = brief.Kernel(
        name=kernel.name,
        device=device,
        status=_STATUSES[standing.tone],
        summary=f"{standing.outcome} {standing.text}",
        counts=counts,
        findings=findings or list(_undiagnosed(rows)),
        notes=[note.text for note in merged.notes if note.backend in labels],
        gaps=list(_gaps(kernel, rows)) if kernel.is_available else [],
        times=list(_times(rows)),
    )
    if accuracy.that_ran(rows).empty:
        # Its standing repeats its notes, and has only the start of a traceback or a compiler's message.
        why = standing.text.removesuffix("".join(f" {note}." for note in described.notes))
        described.status = "not run"
        described.summary = f"{standing.outcome} {kernel.records[0].unavailable or why}"
    else:
        described.notes += _remarks(merged, rows)
    return described


def _counts(rows: pd.DataFrame) -> brief.Counts:
    statuses = rows["status"].tolist()
    return brief.Counts(
        passed=statuses.count("pass"),
        failed=sum(map(statuses.count, FAILING)),
        known_failures=statuses.count("xfail"),
        unsupported=statuses.count("unsupported"),
    )


def _finding(record: FindingRecord) -> brief.Finding:
    shared = (name for name in brief.Finding.__struct_fields__ if hasattr(record, name))
    return brief.Finding(**{name: getattr(record, name) for name in shared}, example=str(record.worst or ""))


def _undiagnosed(rows: pd.DataFrame) -> Iterator[brief.Finding]:
    """A run that is interrupted has failures, but no findings yet."""
    failed = rows[rows["status"].isin(FAILING)].fillna({"cause": "unknown"})
    for _, own in failed.groupby(["status", "cause"], sort=False):
        first = own.iloc[0]
        yield brief.Finding(cause=first.cause, status=first.status, count=len(own), summary=first.reason)


def _gaps(kernel: Kernel, rows: pd.DataFrame) -> Iterator[brief.Gap]:
    if names := list(dict.fromkeys(name for record in kernel.records for name in record.untested)):
        yield brief.Gap(what=listed(names), why=KEPT_DEFAULTS)
    # Cases past the bound have a note of their own.
    skipped = rows["reason"][(rows["status"] == "unsupported") & (rows[SYMPTOM] != Symptom.PAST_THE_BOUND)]
    for count, reason in _commonest(skipped):
        yield brief.Gap(what=f"{counted(count, 'case')} ({reason})", why="unsupported")
    yield from (brief.Gap(what=gap.what, why=gap.why) for gap in gaps_of(kernel.records))


def _remarks(merged: Merged, rows: pd.DataFrame) -> Iterator[str]:
    if rows["interpreted"].any():
        yield "it ran in an interpreter, and not as compiled code"
    if len(known := rows["reason"][rows["status"] == "xfail"]):
        yield f"{counted(len(known), 'case')} failed as expected, such as {_commonest(known)[0][1]}"
    if any("precision" in run.header.suites for run in merged.files):
        yield from (line.partition(", ")[2] for line in accuracy.precision_lines(rows.assign(label="")))


def _commonest(reasons: "pd.Series[str]") -> list[tuple[int, str]]:
    """Reasons that differ only in a number are one."""
    kinds = [own for _, own in reasons.groupby(reasons.str.replace(NUMBER, "#", regex=True), sort=False)]
    kinds.sort(key=len, reverse=True)
    quoted = [(len(own), one_line(own.iloc[0], _LONGEST_REASON)) for own in kinds[:_REASONS_QUOTED]]
    rest = sum(map(len, kinds[_REASONS_QUOTED:]))
    return [*quoted, (rest, "other reasons")] if rest else quoted


def _times(rows: pd.DataFrame) -> Iterator[brief.Time]:
    if (timed := speed.timed(rows)).empty:
        return
    for workload, line in speed.workload_lines(timed):
        for row in line:
            figures = ("time_low_us", "time_high_us", "copy_ratio", "floor_us")
            yield brief.Time(
                workload=workload,
                case=row.case,
                time_us=float(row.time_us),
                doubts=speed.timing_flags(row),
                **{name: finite(getattr(row, name)) for name in figures},
            )


def _recording(run: StoredRun) -> brief.Kernel:
    answer, rows = answer_of(run), run.rows
    failed, findings = rows[rows["status"] == "fail"], []
    for cause, sentence, facts in answer.mistakes:
        keys = failed[KEY][failed["reason"] == sentence]
        count = int(((failed["cause"] == cause) & failed[KEY].isin(keys)).sum())
        where = "; ".join(f"{name}: {text}" for name, text in facts)
        findings.append(
            brief.Finding(cause=cause, status="fail", count=count, summary=sentence, condition=where)
        )
    fitted = rows[rows["rope"] != ""].drop_duplicates("rope")
    return brief.Kernel(
        name=run.backends[0].backend if run.backends else run.name,
        device=run.backends[0].device if run.backends else "",
        status=_STATUSES[answer.tone],
        summary=" ".join(answer.lines),
        counts=_counts(rows),
        findings=findings,
        notes=answer.remarks,
        ropes=list(map(_rope, fitted.itertuples())),
    )


def _rope(row: Any) -> brief.Rope:
    return brief.Rope(
        summary=row.rope,
        pairing=row.pairing,
        rotary_dim=int(row.rotary_dim),
        rotary_start=int(row.rotary_start),
        base=finite(row.base),
        magnitude=finite(row.magnitude),
    )
