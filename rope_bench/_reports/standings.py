"""One plain line for each kernel, and which to take."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from rope_bench._reports.accuracy import exactness, that_ran
from rope_bench._reports.advice import choices
from rope_bench._reports.brief import Choice
from rope_bench._reports.hardware import hardware_sentences
from rope_bench._reports.merged import Merged
from rope_bench._reports.speed import copy_share, is_near_floor, mode_suffix, timed
from rope_bench._reports.table import Tone
from rope_bench._reports.text import listed, measure, one_line
from rope_bench._results.records import FAILING, BackendRecord
from rope_bench._wording import counted

_BOUND = (
    "A case passes if every output is within its bound: the most that rounding can move it from the exact "
    "result, at the precision that the kernel is held to."
)
_COPY = (
    "RoPE is limited by memory, so the speed of a plain copy of the same bytes is about the best possible."
)
_DEVICES = (
    "Devices are ranked by the time of the fastest kernel on each. Shares of a copy's speed do not rank "
    "them, as a faster device also copies faster."
)
_ANY = "any that passed and is exact enough. `rope-bench perf` ranks those that share a workload."
_OURS = "rope-bench "  # how our kernels' `library` starts
_LONGEST_REASON = 200


class Standing(NamedTuple):
    """Reads as one sentence, such as "mine" "passed" "all 3 cases."."""

    name: str
    outcome: str
    tone: Tone
    text: str


class Summary(NamedTuple):
    standings: list[Standing]
    choices: list[Choice]
    advice: list[str]
    captions: list[str]
    hardware: list[str]  # which device is faster, where several were timed


def summary_of(merged: Merged) -> Summary:
    """A kernel's `verify` and `perf` runs on one device make one line."""
    standings, on_device = [], dict[str, list[tuple[str, Standing, pd.DataFrame]]]()
    for name, place, records in merged.kernels:
        own = merged.rows["label"].isin([record.backend for record in records])
        rows = merged.rows[own & (merged.rows["device"] == records[0].device)]
        standings.append(Standing(name + place, *_result(merged, records, rows)))
        if len(that_ran(rows)) and not any(record.baseline for record in records):
            on_device.setdefault(place, []).append((name, standings[-1], rows))
    chosen, advice, winners = list[Choice](), list[str](), list[tuple[str, pd.DataFrame]]()
    for place, rivals in on_device.items():
        if len(rivals) < 2:
            continue
        passed, left_out = _candidates(merged, rivals, place)
        own_choices = choices(passed, rivals[0][2]["device"].iloc[0]) if len(passed) > 1 else []
        if len(passed) == 1:
            advice += (f"Which to take{place}: {name}, the only one that passed in full." for name in passed)
            winners += passed.items()
        elif passed and not own_choices:
            advice.append(f"Which to take{place}: {_ANY}")
        chosen += own_choices
        advice += left_out
        winners += ((name, passed[name]) for choice in own_choices for name in choice.take)
    advice += _cautions(winners)
    captions = [_BOUND] if on_device else []
    hardware = hardware_sentences(merged.rows_of("perf"))
    if len(timed(merged.rows)):
        captions.append(_COPY)
    if hardware:
        captions.append(_DEVICES)
    return Summary(standings, chosen, advice, captions, hardware)


def _candidates(
    merged: Merged, rivals: list[tuple[str, Standing, pd.DataFrame]], place: str
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """With a sentence on each that passed here but failed elsewhere. It is left out, however fast."""
    passed, left_out = {}, []
    for name, standing, rows in rivals:
        if standing.tone == "good":
            statuses = set(_of_same_version(merged, rows)["status"])
            if not statuses.isdisjoint(FAILING):
                left_out.append(f"{name} is not recommended{place}, as it failed in another of these runs.")
            elif "xfail" in statuses:
                left_out.append(f"{name} is not recommended{place}, as it has known failures.")
            else:
                passed[name] = rows
    return passed, left_out


def _cautions(winners: list[tuple[str, pd.DataFrame]]) -> Iterator[str]:
    """Said once, of the kernels that the advice names on any device."""
    if unverified := list(dict.fromkeys(n for n, rows in winners if "verify" not in set(rows["command"]))):
        yield f"Only the timed cases of {listed(unverified)} were checked. Run `rope-bench verify` first."
    if ours := list(dict.fromkeys(n for n, rows in winners if rows["library"].iloc[0].startswith(_OURS))):
        subject = f"{listed(ours)} {'are' if ours[1:] else 'is'}"
        yield f"{subject} rope-bench's own. The package `rope_backends` has the functions to call."


def _of_same_version(merged: Merged, rows: pd.DataFrame) -> pd.DataFrame:
    """A kernel's rows, and those that other runs have for it under another label."""
    own, device = set(rows["label"]), str(rows["device"].iloc[0])
    sources = {record.source for record in merged.backends if record.backend in own} - {""}
    labels = {record.backend for record in merged.backends if record.source in sources}
    others = merged.rows[~merged.rows["run"].isin(rows["run"]) & (merged.rows["device"] == device)]
    return pd.concat([rows, others[others["label"].isin(labels)]])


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
    if unfinished:
        tally += ", but its run is incomplete"
    copy = "this device's copy speed" if any(kernel.place for kernel in merged.kernels) else "a copy's speed"
    sentences = [tally, exactness(ran), *_speeds(timed(ran), copy)]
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


def _speeds(rows: pd.DataFrame, copy: str) -> Iterator[str]:
    if rows.empty:
        return
    for (cache, method), own in rows.groupby(["cache", "method"], sort=False):
        mode = mode_suffix(cache, method)
        own = own[~own["above_ceiling"].astype(bool)]
        few, shares = own[is_near_floor(own)], own["copy_ratio"][~is_near_floor(own)].dropna()
        if len(shares):
            yield f"It runs at {copy_share(shares.median())} of {copy}{mode}{_median_of(len(shares))}"
        if len(few):
            time, floor = (measure(few[column].median()) for column in ("time_us", "floor_us"))
            median = _median_of(len(few))
            yield f"On few tokens it takes {time} µs{mode}{median}; an almost empty kernel takes {floor} µs"


def _median_of(count: int) -> str:
    return f" (the median of {count:,} workloads)" if count > 1 else ""
