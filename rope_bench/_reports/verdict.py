"""Whether stored runs amount to success, and the exit status that says so."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from rope_bench._reports.accuracy import that_ran
from rope_bench._reports.table import Tone, tone_of
from rope_bench._reports.text import STATUS_WORDS
from rope_bench._results.reading import StoredRun, group_shards, grouped_by, is_complete
from rope_bench._results.records import EXCUSED, FAILING
from rope_bench._wording import counted

_SHARDS_LISTED = 12


@dataclass(frozen=True)
class Verdict:
    exit_status: int
    headline: str
    problems: list[str]
    unfinished: frozenset[str]  # the backends that have one of those problems; "" stands for all

    @property
    def tone(self) -> Tone:
        return tone_of(self.exit_status)


def verdict_of(runs: Sequence[StoredRun], *, whole: bool = True) -> Verdict:
    """`whole=False` is for a run that has just made one shard, and cannot know of the others."""
    groups = group_shards(runs)
    statuses = Counter(status for run in runs for status in run.rows["status"].tolist())
    bad_files = _file_problems(groups, whole)
    not_run = [problem for shards in groups for problem in _coverage_problems(shards)]
    unverified, excused = list(_unverified_timings(runs)), list(_excused_backends(groups))
    named = [*(("", problem) for problem in bad_files), *unverified, *not_run, *excused]
    problems = list(dict.fromkeys(f"{name} {text}" if name else text for name, text in named))
    ran = statuses.total() - statuses["unsupported"]
    tally = _tally(statuses, ran, all(run.header.command == "perf" for run in runs))
    if any(statuses[status] for status in FAILING):
        status, headline = 1, f"FAILED: {tally}"
    elif bad_files:
        status, headline = 2, f"INCOMPLETE: {tally}, but the files do not make up one whole run"
    elif unverified:
        status, headline = 2, f"INCOMPLETE: {tally}, but what was timed is not what was verified"
    elif not statuses and not problems and groups and all(map(_work_is_elsewhere, groups)):
        status, headline = 0, "EMPTY SHARD: every case of this run falls to another shard"
    elif not ran:
        unsupported = f" ({counted(statuses['unsupported'], 'case')} unsupported)" if statuses else ""
        status, headline = 3, f"NOTHING RAN{unsupported}"
    elif excused:
        status, headline = 3, f"INCOMPLETE: {tally}, but the known failures leave nothing tested"
    elif problems:
        status, headline = 3, f"INCOMPLETE: {tally}, but not all that was asked for ran"
    else:
        status, headline = 0, f"PASSED: {tally}"
    return Verdict(status, headline, problems, frozenset(name for name, _ in named))


def missing_rows(runs: Sequence[StoredRun]) -> list[str]:
    """Why a look at these rows alone could find nothing wrong, although they are not whole runs."""
    groups = group_shards(runs)
    reasons = _file_problems(groups, whole=True) + [_interruption(run) for run in runs if not run.end]
    for shards in groups:
        if all(run.rows.empty for run in shards):
            reasons.append(f"nothing ran in {shards[0].name}")
        elif not any(run.rows["status"].isin(FAILING).any() for run in shards):
            reasons += (f"{name} {text}" for run in shards for name, text in _stopped_early(run))
    return reasons


def has_telling_pass(rows: pd.DataFrame) -> bool:
    """Whether one of a kernel's rows passed where a wrong kernel would have failed the run."""
    passes = rows[(rows["status"] == "pass") & _is_filled(rows)]
    if not (rows["status"] == "xfail").any():
        return not passes.empty
    # Where nothing turns, as at position 0, even a wrong kernel has no error. In float64 a right one may not.
    turned = (passes["max_abs_error"] > 0) | (passes["dtype"] == "float64")
    return bool((turned & ~passes[EXCUSED]).any())


def _is_filled(rows: pd.DataFrame) -> "pd.Series[bool]":
    return (rows["batch"] > 0) & (rows["seq"] > 0) & (rows["heads"] + rows["k_heads"] > 0)


def _excused_backends(groups: Sequence[Sequence[StoredRun]]) -> Iterator[tuple[str, str]]:
    for shards in filter(is_complete, groups):
        for name, own in pd.concat([run.rows for run in shards]).groupby("backend", sort=False):
            statuses = set(own["status"])
            if "xfail" in statuses and statuses.isdisjoint(FAILING) and not has_telling_pass(own):
                yield str(name), "is shown right nowhere: known failures cover every case in which it turns"


def _unverified_timings(runs: Sequence[StoredRun]) -> Iterator[tuple[str, str]]:
    """Beside a `verify` of the same name and device, a timing reads as that of a verified kernel."""
    versions = [
        (run, (record.backend, record.device), record.source)
        for run in runs
        for record in run.backends
        if record.source
    ]
    for run, kernel, source in versions:
        verified = {s: r.name for r, k, s in versions if k == kernel and r.header.command == "verify"}
        if verified and source not in verified:
            files = ", ".join(verified.values())
            yield kernel[0], f"was timed in {run.name} at another version than was verified in {files}"


def _tally(statuses: Counter[str], ran: int, only_timed: bool) -> str:
    failed = sum(statuses[status] for status in FAILING)
    cases = counted(ran, "timed case" if only_timed and not failed else "case")
    text = f"{failed or statuses['pass']:,} of {cases} {'failed' if failed else 'passed'}"
    if failed > statuses["fail"]:
        kinds = (f"{statuses[status]:,} {STATUS_WORDS[status]}" for status in FAILING if statuses[status])
        text += f" ({', '.join(kinds)})"
    if statuses["xfail"]:
        text += f", {counted(statuses['xfail'], 'known failure')}"
    if statuses["unsupported"]:
        text += f"; {statuses['unsupported']:,} more skipped as unsupported"
    return text


def _work_is_elsewhere(shards: Sequence[StoredRun]) -> bool:
    return not is_complete(shards) and any(record.supported for run in shards for record in run.backends)


def _file_problems(groups: Sequence[Sequence[StoredRun]], whole: bool) -> list[str]:
    problems = [problem for shards in groups for problem in _shard_problems(shards, whole)]
    parts = [shards[0] for shards in groups if not is_complete(shards)]
    problems += (
        f"{first.name} and {second.name} are shards of different runs: "
        "their backends, suites, options or known failures differ"
        for first, second in itertools.pairwise(parts)
        if first.header.command == second.header.command
    )
    return problems


def _shard_problems(shards: Sequence[StoredRun], whole: bool) -> Iterator[str]:
    count = shards[0].header.shard[1]
    given = Counter(run.header.shard[0] for run in shards)
    for index, times in given.items():
        if times > 1:
            names = ", ".join(run.name for run in shards if run.header.shard[0] == index)
            what = f"shard {index}/{count}" if count > 1 else "one run"
            yield f"{what} is repeated, so its cases count {times} times ({names})"
    records = [(run, record) for run in shards for record in run.backends if not record.unavailable]
    for name, own in grouped_by(records, lambda pair: pair[1].backend).items():
        if len({(run.header.kernels.get(name), record.source, record.library) for run, record in own}) > 1:
            yield f"the shards of {shards[0].name} ran different versions of {name}"
        elif len({record.cases for _, record in own}) > 1:
            yield f"the shards of {shards[0].name} planned different cases for {name}, so some ran in none"
    if whole and (missing := count - len(given)):
        absent = (f"{index}/{count}" for index in range(1, count + 1) if index not in given)
        listed = ", ".join(itertools.islice(absent, _SHARDS_LISTED))
        if missing > _SHARDS_LISTED:
            listed += ", …"
        subject = f"shard {listed} is" if missing == 1 else f"shards {listed} are"
        yield f"{subject} missing from the run of {shards[0].name}"


def _coverage_problems(shards: Sequence[StoredRun]) -> Iterator[tuple[str, str]]:
    """Each as a backend's name, or "" if it concerns the whole run, and the rest of a sentence."""
    rows = pd.concat([that_ran(run.rows) for run in shards])
    ran, finished = set(rows["backend"]), is_complete(shards) and all(run.end for run in shards)
    if finished:
        for name in sorted(ran - set(rows["backend"][_is_filled(rows)])):
            yield name, "ran only on empty tensors, so nothing of it was tested"
        cut_short = {name for run in shards for name, _ in _stopped_early(run)}
        for record in (record for record in shards[0].backends if record.backend not in cut_short):
            judged = set(rows["ordinal"][rows["backend"] == record.backend])
            for need, ordinals in record.needs.items():
                if judged.isdisjoint(ordinals):
                    yield record.backend, f"was judged on no case of {need}"
    for run in shards:
        yield from (("", text) for text in run.header.unread)
        if run.end is None:
            yield "", _interruption(run)
        yield from (stopped := dict(_stopped_early(run))).items()
        for record in run.backends:
            name = record.backend
            yield from ((name, f"supports no case of {layer}") for layer in record.uncovered)
            if record.unavailable:
                if name in ran:
                    yield name, f"could not run in {run.name}, so its share of the cases is missing"
                elif record.named:
                    yield name, "was asked for, but cannot run here"
            elif record.named and name not in {*ran, *stopped} and (finished or not record.supported):
                yield name, "was asked for, but supports none of the cases"


def _interruption(run: StoredRun) -> str:
    return f"{run.name} was interrupted after {counted(len(run.rows), 'case')}; --resume finishes it"


def _stopped_early(run: StoredRun) -> Iterator[tuple[str, str]]:
    stored = run.rows["backend"].value_counts()
    for record in run.backends:
        left = record.planned - stored.get(record.backend, 0)
        if run.end and left > 0 and not record.unavailable:
            planned = counted(record.planned, "case")
            yield record.backend, f"stopped early: {left:,} of its {planned} did not run"
