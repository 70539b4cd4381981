"""Two runs, row against row: the regression gate."""

from collections.abc import Iterator
from typing import Any, get_args

import pandas as pd

from rope_bench._cases.case import AXES
from rope_bench._errors import UsageError
from rope_bench._reports.accuracy import that_ran
from rope_bench._reports.hardware import hardware_sentences
from rope_bench._reports.merged import Merged
from rope_bench._reports.significance import Change, Outcome, Timing, judge_timings
from rope_bench._reports.speed_tables import hardware_table
from rope_bench._reports.table import Table
from rope_bench._reports.text import joined
from rope_bench._reports.verdict import verdict_of
from rope_bench._results.reading import StoredRun
from rope_bench._results.records import FAILING, BackendRecord
from rope_bench._stages.specs import PRECISION
from rope_bench._wording import BY_BACKEND, NOT_DECLARED, OUTSIDE_WHEN, counted

DEFAULT_THRESHOLD = 0.03
GROWN_ERROR = 1.25
_REFUSALS = (NOT_DECLARED, OUTSIDE_WHEN, BY_BACKEND)
_WRONG = (*FAILING, "xfail")


class Comparison:
    """In the frames of matched rows, the old run's columns end in `_old`."""

    def __init__(self, old: StoredRun, new: StoredRun, *, threshold: float = DEFAULT_THRESHOLD) -> None:
        """`threshold` is the smallest change in time that counts, as a fraction."""
        if not 0 <= threshold < 1:
            raise UsageError(f"--threshold is a share, such as 0.05 for 5%, not {threshold:g}")
        _refuse_unlike(old, new)
        self.old, self.new, self.threshold = old, new, threshold
        is_perf = new.header.command == "perf"
        matched, self.only_old, only_new = _match(old.rows, new.rows)

        added = only_new["status"].isin(_WRONG) & ~_known_before(old, new, only_new)
        self.added_failures, self.only_new = only_new[added], only_new[~added]

        changed = matched[matched["status"] != matched["status_old"]]
        broke = changed["status"].isin(_WRONG) & ~changed["status_old"].isin(FAILING)
        # That a kernel is interpreted on another device, and so not timed, is not its doing.
        excused = (changed["device"] != changed["device_old"]) & changed["interpreted"]
        broke |= (changed["status"] == "unsupported") & (changed["status_old"] == "pass") & ~excused
        self.new_failures, self.other_statuses = changed[broke], changed[~broke]

        moved = matched["device"] != matched["device_old"]
        # A wrong result is wrong on any device, but times from two devices say nothing about the kernel.
        judged = matched[~moved] if is_perf else matched
        passing = judged[(judged["status"] == "pass") & (judged["status_old"] == "pass")]
        self.grown_errors = passing[passing["max_abs_error"] > GROWN_ERROR * passing["max_abs_error_old"]]
        self.timings = _timings(passing, threshold) if is_perf else []
        self.hardware = _hardware(old, new) if is_perf else None
        self.leads = hardware_sentences(Merged([old, new]).rows) if is_perf else []  # of device over device
        self.remarks = _remarks(old, new, not is_perf and bool(moved.any()))

        # Where a kernel's constants choose the cases, another version has others, and has lost nothing.
        steered = {grid for record in new.backends for grid in record.steered}
        lost = that_ran(self.only_old[~self.only_old["grid"].isin(steered)])
        self.retreats = list(_retreats(old, new, lost))  # how backends now promise less
        self.missing = list(_missing(old, new, lost))  # what the new run was not asked to test, or could not
        self.exit_status, self.headline = _conclusion(self, matched, judged)


def _refuse_unlike(old: StoredRun, new: StoredRun) -> None:
    if old.header.command == new.header.command == "inspect":
        raise UsageError("compare takes runs of verify or perf; to see both of these, use report")
    if old.header.command != new.header.command:
        raise UsageError(
            f"{old.name} is a {old.header.command} run and {new.name} is a {new.header.command} run; "
            "compare two of one kind"
        )
    if new.header.command == "perf" and len({*old.rows["method"], *new.rows["method"]}) > 1:
        earlier = min(old, new, key=lambda run: run.rows["method"].min())
        raise UsageError(
            f"{earlier.name} was timed by an earlier method, so its times do not compare with the other's; "
            "time its kernels again with this release"
        )


def _asked_the_same(old: StoredRun, new: StoredRun) -> bool:
    return (old.header.plan, old.header.shard) == (new.header.plan, new.header.shard)


def _known_before(old: StoredRun, new: StoredRun, rows: pd.DataFrame) -> "pd.Series[bool]":
    """The known failures that are an old fault on other cases: the request and the entries are the same."""
    known = old.rows[old.rows["status"] == "xfail"]
    same = _asked_the_same(old, new) and old.header.known_failures == new.header.known_failures
    causes, old_causes = (frame["backend"] + " " + frame["cause"].fillna("") for frame in (rows, known))
    return (rows["status"] == "xfail") & causes.isin(old_causes) & same


def _retreats(old: StoredRun, new: StoredRun, lost: pd.DataFrame) -> Iterator[str]:
    before = {record.backend: record for record in old.backends if not record.unavailable}
    for record in new.backends:
        if record.unavailable or not (earlier := before.get(name := record.backend)):
            continue
        passes = lost[(lost["backend"] == name) & (lost["status"] == "pass")]
        if len(passes) and _asked_the_same(old, new) and _takes_less(earlier, record, passes, new):
            yield f"{name} takes fewer kinds of case than it passed before"
        if earlier.device != record.device:
            continue
        for clause, order in PRECISION.items():
            was, now = getattr(earlier, clause), getattr(record, clause)
            if was in order and now in order and order.index(now) > order.index(was):
                yield f"{name} is held to a wider bound: {clause}={now}, in place of {was}"


def _missing(old: StoredRun, new: StoredRun, lost: pd.DataFrame) -> Iterator[str]:
    running = {record.backend for record in new.backends if not record.unavailable}
    for name, count in lost["backend"].value_counts(sort=False).items():
        if name not in running:
            yield f"{name} ran in the old run, and not in the new one"
        elif not _asked_the_same(old, new):
            yield f"{name} no longer runs {counted(count, 'case')}, as the runs asked for different ones"


def _takes_less(old: BackendRecord, new: BackendRecord, lost: pd.DataFrame, run: StoredRun) -> bool:
    """A sampled grid has no row for a case that a backend stops taking: it draws fewer, or others."""

    def refused(record: BackendRecord) -> set[str]:
        return {name for why in _REFUSALS for name in (record.not_tested or {}).get(why, ())}

    if old.not_tested is not None and refused(new) - refused(old):
        return True
    if old.device != new.device:
        return False
    before, now = (record.supported - sum(record.steered.values()) for record in (old, new))
    if before != now or run.header.shard[1] > 1 or not run.end:
        return now < before
    rows = that_ran(run.rows[run.rows["backend"] == new.backend])
    return any(set(lost[axis]) - set(rows[axis]) for axis in AXES)


def _match(old: pd.DataFrame, new: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The rows of both runs, then those of one alone. A case that a run repeats is matched in order."""
    key = [name for name in ("backend", "case", "cache") if name in new]
    old_keys, new_keys = (
        pd.MultiIndex.from_frame(rows[key].assign(turn=rows.groupby(key).cumcount())) for rows in (old, new)
    )
    places = old_keys.get_indexer(new_keys)
    found = places >= 0
    partners = old.iloc[places[found]].add_suffix("_old").set_axis(new.index[found])
    return new[found].join(partners), old[~old_keys.isin(new_keys)], new[~found]


def _timings(passing: pd.DataFrame, threshold: float) -> list[tuple[Any, Change]]:
    timings: list[tuple[Any, Change]] = []
    for _, own in passing.groupby("backend", sort=False):
        rows: list[Any] = list(own.itertuples(index=False))
        pairs = [
            (
                Timing(row.samples_us_old, row.copy_samples_us_old, row.timer_old, row.throttled_old),
                Timing(row.samples_us, row.copy_samples_us, row.timer, row.throttled),
            )
            for row in rows
        ]
        timings += zip(rows, judge_timings(pairs, threshold, len(passing)), strict=True)
    return timings


def _hardware(old: StoredRun, new: StoredRun) -> Table | None:
    """The timings on devices that only one of the runs used."""
    shared = set(that_ran(old.rows)["device"]) & set(that_ran(new.rows)["device"])
    rows = Merged([old, new]).rows
    return hardware_table(rows[~rows["device"].isin(shared)], every_backend=True) or None


def _remarks(old: StoredRun, new: StoredRun, verified_elsewhere: bool) -> list[str]:
    remarks = [
        f"{age} run: {problem}"
        for age, run in (("old", old), ("new", new))
        for problem in verdict_of([run], whole=False).problems
    ]
    if failing := int(new.rows["status"].isin(FAILING).sum()):
        remarks.append(f"{counted(failing, 'case')} failed in the new run; `rope-bench report` says why")
    if verified_elsewhere:
        remarks.append("the runs used different devices; a new failure may be the device's doing")
    return remarks


def _conclusion(comparison: Comparison, matched: pd.DataFrame, judged: pd.DataFrame) -> tuple[int, str]:
    outcomes = [change.outcome for _, change in comparison.timings]
    compared = int(((judged["status"] != "unsupported") & (judged["status_old"] != "unsupported")).sum())
    dropped, others_dropped = (
        len(rows) - len(that_ran(rows)) for rows in (comparison.new_failures, comparison.other_statuses)
    )
    counts = []
    if failures := len(comparison.new_failures) - dropped + len(comparison.added_failures):
        counts.append(counted(failures, "new failure"))
    counts += (f"{outcomes.count(name):,} {name}" for name in get_args(Outcome) if name in outcomes)
    if len(comparison.grown_errors):
        counts.append(counted(len(comparison.grown_errors), "grown error"))
    if lost := len(that_ran(comparison.only_old)) + dropped + others_dropped:
        counts.append(f"{lost:,} no longer run")
    if still := int((matched["status"].isin(FAILING) & matched["status_old"].isin(FAILING)).sum()):
        counts.append(f"{still:,} still failing")
    tally = joined(f"{counted(compared, 'case')} compared", joined(*counts), by="; ")
    if failures or dropped or comparison.retreats or "slower" in outcomes:
        return 1, f"REGRESSION: {tally}"
    if (compared or comparison.hardware) and verdict_of([comparison.new], whole=False).problems:
        return 3, f"INCOMPLETE: {tally}, but not all that the new run asked for ran"
    if compared and comparison.missing:
        return 3, f"INCOMPLETE: {tally}, but the new run leaves out some of the old one"
    if compared:
        return 0, f"NO REGRESSION SHOWN: {tally}" if "too noisy" in outcomes else f"NO REGRESSION: {tally}"
    if comparison.hardware:
        return 0, "NO VERDICT: the runs used different devices, so this compares hardware"
    if matched.empty:
        return 3, "NOTHING COMPARED: the runs have no backend, case and cache mode in common"
    return 3, "NOTHING COMPARED: no case that the runs have in common ran in both"
