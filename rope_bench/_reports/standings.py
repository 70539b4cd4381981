"""One plain line for each kernel, and one on which to take."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from rope_bench._reports.accuracy import exactness, that_ran
from rope_bench._reports.merged import Merged, plain_name
from rope_bench._reports.speed import copy_share, forms_of, is_timed, leaders, timed, workload_lines
from rope_bench._reports.table import Tone
from rope_bench._reports.text import one_line
from rope_bench._results.records import FAILING, BackendRecord
from rope_bench._wording import counted

_BOUND = (
    "A case passes if every output is within its bound: the most that rounding can move it from the exact "
    "result, at the precision that the kernel declares."
)
_COPY = (
    "RoPE is limited by memory, so the speed of a plain copy of the same bytes is about the best possible."
)
_ONLY_TIMED = " Only the timed cases were checked, so run `rope-bench verify` first."
_OTHER_FORMS = " Their tasks differ a little, as the notes beside the times say."
_LONGEST_REASON = 200


class Standing(NamedTuple):
    """Reads as one sentence, such as "mine" "passed" "all 3 cases."."""

    name: str
    outcome: str
    tone: Tone
    text: str


class Summary(NamedTuple):
    standings: list[Standing]
    advice: list[str]
    captions: list[str]


def summary_of(merged: Merged) -> Summary:
    """A kernel's `verify` and `perf` runs on one device make one line."""
    kernels: dict[tuple[str, str], list[BackendRecord]] = {}
    for record in merged.backends:
        if record.named or not record.unavailable:
            kernels.setdefault((plain_name(record.backend, record.device), record.device), []).append(record)
    devices = {device for _, device in kernels if device}
    standings, on_device = [], dict[str, list[tuple[str, Standing, pd.DataFrame]]]()
    for (name, device), records in kernels.items():
        own = merged.rows["label"].isin([record.backend for record in records])
        rows = merged.rows[own & (merged.rows["device"] == device)]
        place = f" on {device}" if device and len(devices) > 1 else ""
        standings.append(Standing(name + place, *_result(merged, records, rows)))
        if len(that_ran(rows)):
            on_device.setdefault(place, []).append((name, standings[-1], rows))
    advice = [
        f"Which to take{place}: {choice}"
        for place, rivals in on_device.items()
        if len(rivals) > 1
        for choice in _choices({name: rows for name, standing, rows in rivals if standing.tone == "good"})
    ]
    captions = [_BOUND] * bool(on_device) + [_COPY] * bool(len(_timed(merged.rows)))
    return Summary(standings, advice, captions)


def _timed(rows: pd.DataFrame) -> pd.DataFrame:
    return timed(rows[rows["command"] == "perf"])


def _result(merged: Merged, records: list[BackendRecord], rows: pd.DataFrame) -> tuple[str, Tone, str]:
    ran, labels = that_ran(rows), {record.backend for record in records}
    if ran.empty:
        notes = (f"{note.text}." for note in merged.notes if note.backend in labels)
        return "did not run:", "warn", " ".join((_why_idle(records[0], rows), *notes))
    failed, known = ran[ran["status"].isin(FAILING)], int((ran["status"] == "xfail").sum())
    cases = counted(len(ran), "case")
    if len(failed):
        return "FAILED", "bad", f"{len(failed):,} of {cases}{_why_failed(merged, labels, failed)}"
    tally = f"all {cases}" if len(ran) > 1 else "its one case"
    if known:
        tally = f"{len(ran) - known:,} of {cases}, with {counted(known, 'known failure')}"
    if skipped := len(rows) - len(ran):
        tally += f" that it takes ({skipped:,} more unsupported)"
    unfinished = not merged.verdict.unfinished.isdisjoint({"", *ran["backend"].unique()})
    sentences = [tally + ", but its run is incomplete" * unfinished, exactness(ran), *_speeds(_timed(ran))]
    tone: Tone = "warn" if unfinished or known == len(ran) else "good"
    return "passed", tone, " ".join(f"{sentence}." for sentence in sentences if sentence)


def _why_idle(record: BackendRecord, rows: pd.DataFrame) -> str:
    if record.unavailable or len(rows):
        reason = record.unavailable or rows["reason"].value_counts().index[0]
        return one_line(reason, _LONGEST_REASON).rstrip(".") + "."
    return "no case of it is in these results." if record.supported else "it supports none of the cases."


def _why_failed(merged: Merged, labels: set[str], failed: pd.DataFrame) -> str:
    findings = [finding for finding in merged.findings if finding.backend in labels]
    main = max(findings, key=lambda finding: finding.count, default=None)
    reason = one_line(main.summary if main else failed["reason"].iloc[0], _LONGEST_REASON)
    when = f", {main.condition}" if main and main.condition.startswith("only") else ""
    if len(findings) > 1:
        when = f", in {len(findings)} ways"
    return f"{when}. For example: {reason}." if reason else "."


def _speeds(rows: pd.DataFrame) -> Iterator[str]:
    for cache, own in rows.groupby("cache", sort=False) if len(rows) else ():
        shares = own["copy_ratio"][~own["above_ceiling"].astype(bool)].dropna()
        if len(shares):
            median = f" (the median of {len(shares):,} workloads)" * (len(shares) > 1)
            yield f"It runs at {copy_share(shares.median())} of a copy's speed{_mode(cache)}{median}"


def _mode(cache: object) -> str:
    return "" if cache == "cold" else f" with --cache {cache}"


def _choices(passed: dict[str, pd.DataFrame]) -> Iterator[str]:
    """Among the kernels of one device. One that failed anywhere is no candidate, however fast."""
    unverified = {name for name, own in passed.items() if "verify" not in set(own["command"])}
    if len(passed) < 2:
        yield from (
            f"{name}, the only one that passed in full.{_ONLY_TIMED * len(unverified)}" for name in passed
        )
        return
    rows = _timed(pd.concat([own.assign(label=name) for name, own in passed.items()]))
    races: dict[str, list[list[Any]]] = {}
    other_forms = set()
    for _, line in workload_lines(rows) if len(rows) else ():
        if sum(is_timed(row) and not row.above_ceiling for row in line) > 1:
            races.setdefault(line[0].cache, []).append(leaders(line))
            other_forms |= {line[0].cache} if any(forms_of([row for row in line if is_timed(row)])) else set()
    if not races:
        yield "any that passed and is exact enough. `rope-bench perf` ranks those that share a workload."
    for cache, winners in races.items():
        wins = Counter(row.label for leading in winners for row in leading)
        most = max(wins.values())
        best = [name for name in passed if wins[name] == most]
        subject = "each" if len(best) > 1 else "it"
        yield (
            f"{' or '.join(best)}. Among those that passed, {subject} is fastest or joint fastest "
            f"in {most:,} of {counted(len(winners), 'shared workload')}{_mode(cache)}."
            + _OTHER_FORMS * (cache in other_forms)
            + _ONLY_TIMED * (not unverified.isdisjoint(best))
        )
