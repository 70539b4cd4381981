"""A backend's failures, grouped into findings, each with a shrunk case and its command."""

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from rope_bench._cases.case import BY_A_MODEL, Case, case_id, element_count
from rope_bench._cases.resolve import vary
from rope_bench._diagnosis.assumptions import EARLIER_CALLS, Advice, explain_assumption
from rope_bench._diagnosis.in_parent.checking import (
    DIAGNOSIS_PATIENCE,
    STATE,
    STATE_KEY,
    assumption_of,
    checked,
    checked_afresh,
    patience,
)
from rope_bench._diagnosis.in_parent.conditions import condition
from rope_bench._diagnosis.simplify import plainest, reduced, same_frequencies, shrunk
from rope_bench._errors import Unavailable
from rope_bench._results.records import FAILING, WRONG_FORMS, Cause, FindingRecord, Status, Symptom
from rope_bench._workers.messages import WorkerLost
from rope_bench._workers.worker import Worker

_SECONDS_PER_SEARCH = 20.0
_DECLARATION_PATIENCE = 2.0
_MOST_SEQUENCES_TRIED, _MOST_CONFIGS_TRIED = 12, 64


class Failure(NamedTuple):
    case: Case
    status: Status
    cause: Cause
    key: str
    reason: str
    symptom: Symptom | None


class Tested(Protocol):
    """One backend at the end of a run."""

    label: str
    worker: Worker
    passes: list[Case]
    failures: list[Failure]

    def command(self, case: Case, verb: str = "verify") -> str: ...


def grouped(failures: Sequence[Failure]) -> list[list[Failure]]:
    """The failures of each finding, the main one first."""
    groups: dict[tuple[str, ...], list[Failure]] = {}
    for failure in sorted(failures, key=lambda failure: case_id(failure.case)):
        kind: tuple[str, ...] = (assumption_of(failure.case, failure.symptom),)
        if failure.cause == "unknown":
            # Only the way in which they failed can tell their faults apart.
            kind = (failure.status, failure.key if failure.status == "error" else "")
        groups.setdefault((failure.cause, *kind), []).append(failure)
    return sorted(groups.values(), key=lambda group: (group[0].cause == "unknown", -len(group)))


def findings(track: Tested) -> list[FindingRecord]:
    assumed = [failure for failure in track.failures if assumption_of(failure.case, failure.symptom)]
    others = [failure for failure in track.failures if not assumption_of(failure.case, failure.symptom)]
    groups = grouped(others)
    if groups and (declaration := _declaration(track, others)):
        # One line mends them all, so they are one finding.
        found = [_finding(track, max(groups, key=len), others, declaration)]
    else:
        found = _without_repeats([_finding(track, group, group) for group in groups])
    return found + _assumption_findings(track, grouped(assumed))


def _without_repeats(found: Sequence[FindingRecord]) -> list[FindingRecord]:
    """Failures that began apart, as one exception may, can shrink to the same thing."""
    kept: dict[tuple[str, str], FindingRecord] = {}
    for finding in found:
        same = finding.cause, finding.key or finding.case
        if first := kept.get(same):
            when = first.condition if first.condition == finding.condition else ""
            finding = replace(first, count=first.count + finding.count, condition=when)
        kept[same] = finding
    return list(kept.values())


def _assumption_findings(track: Tested, groups: Sequence[Sequence[Failure]]) -> list[FindingRecord]:
    """Each with the one line that declares them all."""
    examples = [min(group, key=lambda failure: element_count(failure.case)) for group in groups]
    assumptions = [assumption_of(example.case, example.symptom) for example in examples]
    declaration = None
    with contextlib.suppress(WorkerLost, Unavailable):
        if groups:
            declaration = track.worker.ask(lambda service: service.declaration_assuming(assumptions))
    return [
        _finding(track, group, group, declaration)
        if example.case.arguments in BY_A_MODEL
        else _record(track, example, len(group), declaration, summary=explain_assumption(assumption).sentence)
        for group, example, assumption in zip(groups, examples, assumptions, strict=True)
    ]


def _record(track: Tested, example: Failure, count: int, advice: Advice | None, **said: Any) -> FindingRecord:
    return FindingRecord(
        backend=track.label,
        status=example.status,
        cause=example.cause,
        key=example.key,
        count=count,
        case=case_id(example.case),
        command=track.command(example.case, "perf" if example.symptom == Symptom.TIMED else "verify"),
        declaration=advice.line if advice else "",
        flag=advice.flag if advice else "",
        **said,
    )


def _finding(
    track: Tested, group: Sequence[Failure], covered: Sequence[Failure], declaration: Advice | None = None
) -> FindingRecord:
    # An ordinary case reads better than an empty or a vast one.
    example = min(
        group,
        key=lambda f: (
            f.symptom == Symptom.TIMED,
            f.status != "fail",
            f.key == STATE_KEY,  # it may not show when run alone
            not element_count(f.case),
            element_count(f.case) > 2**16,
        ),
    )
    case, plain, summary, worst, when = example.case, example.case, example.reason, None, ""
    with contextlib.suppress(WorkerLost, Unavailable):
        if any(failure.symptom == Symptom.EARLIER_CALLS for failure in group):
            case, summary = _call_sequence(track, group)
            worst = checked_afresh(track.worker, case).worst
        elif example.status == "crash" and checked_afresh(track.worker, case).status != "crash":
            summary += ", but not in a fresh process, so this command alone may not show it"
        elif example.status != "timeout" and example.symptom not in (Symptom.TIMED, Symptom.LEAK):
            plain, case, summary = (_shrunk_crash if example.status == "crash" else _shrunk)(track, example)
            worst = None if example.status == "crash" else checked(track.worker, case).worst
            cases = [failure.case for failure in covered]
            when = condition(cases, track.passes, plain, _probe(track), shrunk=[case])
    shown = example._replace(case=case)
    return _record(track, shown, len(covered), declaration, summary=summary, condition=when, worst=worst)


def _in_time(test: Callable[[Case], bool]) -> Callable[[Case], bool]:
    deadline = time.monotonic() + _SECONDS_PER_SEARCH
    return lambda case: time.monotonic() < deadline and test(case)


def _probe(track: Tested) -> Callable[[Case], bool | None]:
    """Whether a case fails, in whatever way: one fault can show under several causes."""
    deadline = time.monotonic() + _SECONDS_PER_SEARCH

    @cache
    def fails(case: Case) -> bool | None:
        status = checked(track.worker, case).status if time.monotonic() < deadline else "unsupported"
        return None if status == "unsupported" else status != "pass"

    return fails


def _shrunk(track: Tested, example: Failure) -> tuple[Case, Case, str]:
    """The plainest case with this fault, the smallest case with the same diagnosis, and its sentence."""
    first, waiting = example.case, DIAGNOSIS_PATIENCE * patience(example.case)
    plain = track.worker.ask(lambda service: service.investigator.reduce(first), waiting)
    found = track.worker.ask(lambda service: service.investigator.explain(plain), waiting)
    if not found or found.cause != example.cause:
        return example.case, example.case, example.reason
    said = {plain: found}

    def says_the_same(case: Case) -> bool:
        if track.worker.opening.keeps_frequencies and not same_frequencies(plain, case):
            return False
        if other := track.worker.try_asking(
            lambda service: service.investigator.explain(case), patience(case)
        ):
            said[case] = other
        return other is not None and (other.cause, other.key) == (found.cause, found.key)

    case = shrunk(plain, _in_time(says_the_same))
    return plain, case, said[case].sentence


def _shrunk_crash(track: Tested, example: Failure) -> tuple[Case, Case, str]:
    said = {example.case: example.reason}

    @cache
    def crashes(case: Case) -> bool:
        result = checked(track.worker, case)
        said.setdefault(case, result.reason)
        return result.status == "crash"

    in_time = _in_time(crashes)
    case = reduced(example.case, lambda _: True, in_time)
    if not case.tuning and not in_time(replace(case, tuning=1)):
        # It takes its first autotune config well, and a later one not.
        tuned = (replace(case, tuning=number) for number in range(2, _MOST_CONFIGS_TRIED + 1))
        case = next(filter(in_time, tuned), case)
    case = shrunk(case, in_time)
    if case.tuning:
        return case, case, f"under its autotune config number {case.tuning}, {said[case]}"
    return case, case, said[case]


def _call_sequence(track: Tested, group: Sequence[Failure]) -> tuple[Case, str]:
    """A case that makes the earlier calls itself, so that it fails when run alone."""
    worker, first = track.worker, group[0].case
    plain = plainest(first, lambda case: checked(worker, case, repeat=False).status != "unsupported")
    tried = [vary(plain, calls=calls) for calls in EARLIER_CALLS]
    in_sequence = [failure.case for failure in group if failure.case.calls in EARLIER_CALLS]
    tried += in_sequence[:_MOST_SEQUENCES_TRIED]
    tried += [vary(first, calls=calls) for calls in EARLIER_CALLS]
    for case in filter(None, tried):
        if (result := checked_afresh(worker, case)).status not in FAILING:
            continue
        if checked_afresh(worker, vary(case, calls="once") or case).status == "pass":
            after = f"after {EARLIER_CALLS[case.calls]}"
            does = f"raises {after} ({result.reason})" if result.status == "error" else f"is wrong {after}"
            return case, f"{STATE}: right in a fresh process, it {does}"
    return first, f"{STATE}, so this command alone will not show it; the whole run with --jobs 1 will"


def _declaration(track: Tested, failures: Sequence[Failure]) -> Advice | None:
    small = [failure.case for failure in failures if element_count(failure.case) <= 2**20]
    if not small or any(
        f.status not in ("fail", "error") or f.cause == "state" or f.symptom == Symptom.TIMED
        for f in failures
    ):
        return None
    raises = any(f.status == "error" or f.symptom in WRONG_FORMS for f in failures)
    causes = {failure.cause for failure in failures}
    try:
        return track.worker.ask(
            lambda service: service.right_declaration(small, causes, raises), _DECLARATION_PATIENCE
        )
    except (WorkerLost, Unavailable):
        return None
