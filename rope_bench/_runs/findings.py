"""A backend's failures, grouped into findings, each with a shrunk case and its command."""

import contextlib
import shlex
import time
from collections.abc import Callable, Sequence

from rope_bench._cases.case import Case, case_id, case_text, element_count
from rope_bench._cases.resolve import vary
from rope_bench._cases.spelling import CHOICES
from rope_bench._diagnosis.conditions import condition
from rope_bench._diagnosis.simplify import plainest, reduced, shrunk
from rope_bench._errors import Unavailable
from rope_bench._results.records import FindingRecord
from rope_bench._runs.checking import STATE, checked, checked_afresh, patience
from rope_bench._runs.track import Failure, Track
from rope_bench._workers.messages import WorkerLost

_SHRINKING_SECONDS = 20.0
_DECLARATION_PATIENCE = 2.0


def grouped(failures: Sequence[Failure]) -> list[list[Failure]]:
    """The failures of each finding, the main one first."""
    groups: dict[tuple[str, str], list[Failure]] = {}
    for failure in sorted(failures, key=lambda failure: case_id(failure.case)):
        # Without a cause, only the way in which cases failed can tell their faults apart.
        manner = failure.status + failure.reason.partition(":")[0] * (failure.status == "error")
        groups.setdefault((failure.cause, manner if failure.cause == "unknown" else ""), []).append(failure)
    return sorted(groups.values(), key=len, reverse=True)


def findings(track: Track) -> list[FindingRecord]:
    found = [_finding(track, group) for group in grouped(track.failures)]
    if found and all(failure.status in ("fail", "error") for failure in track.failures):
        found[0].declaration = _declaration(track)
    return found


def _finding(track: Track, group: Sequence[Failure]) -> FindingRecord:
    # An ordinary case reads better than an empty or a vast one.
    example = min(
        group, key=lambda f: (f.status != "fail", not element_count(f.case), element_count(f.case) > 2**16)
    )
    case, summary, worst = example.case, example.reason, None
    with contextlib.suppress(WorkerLost, Unavailable):
        if STATE in example.reason:
            case, summary = _call_sequence(track, group)
            worst = checked_afresh(track.worker, case).worst
        elif example.status == "crash":
            crashes = _in_time(
                lambda c: (r := checked(track.worker, c)).status == "crash" and r.cause == example.cause
            )
            case = shrunk(reduced(case, lambda _: True, crashes), crashes)
            summary = checked(track.worker, case).reason or summary
        elif example.status != "timeout":
            case, summary = _shrunk(track, example)
            worst = checked(track.worker, case).worst
    return FindingRecord(
        backend=track.spec.label,
        status=example.status,
        cause=example.cause,
        summary=summary,
        count=len(group),
        condition="" if STATE in summary else condition([f.case for f in group], track.passes),
        case=case_id(case),
        worst=worst,
        command=command(track, case),
    )


def _in_time(test: Callable[[Case], bool]) -> Callable[[Case], bool]:
    deadline = time.monotonic() + _SHRINKING_SECONDS
    return lambda case: time.monotonic() < deadline and test(case)


def _shrunk(track: Track, example: Failure) -> tuple[Case, str]:
    def sentence(case: Case) -> str:
        try:
            found = track.worker.call("explain", case, patience=patience(case))
        except WorkerLost:
            return ""
        return str(found.sentence) if found and found.cause == example.cause else ""

    plain = track.worker.call("diagnose", example.case, patience=3 * patience(example.case))[0]
    if not sentence(plain):
        return example.case, example.reason
    case = shrunk(plain, _in_time(lambda candidate: bool(sentence(candidate))))
    return case, sentence(case)


def _call_sequence(track: Track, group: Sequence[Failure]) -> tuple[Case, str]:
    """A case that makes the earlier calls itself, so that it fails when run alone."""
    differences = {
        "longer": "length",
        "shorter": "length",
        "other-base": "base",
        "other-positions": "set of positions",
        "other-dtype": "dtype",
        "other-width": "width",
    }
    plain = plainest(group[0].case, _in_time(lambda c: checked_afresh(track.worker, c).status == "pass"))
    tried = [vary(start, calls=calls) for start in (plain, group[0].case) for calls in CHOICES["calls"][1:]]
    for case in filter(None, [*tried, *(f.case for f in group if f.case.calls != "once")][:16]):
        if checked_afresh(track.worker, case).status in ("fail", "error"):
            return (
                case,
                f"{STATE}. What it keeps from a call with another {differences[case.calls]} goes stale",
            )
    return group[0].case, f"{STATE}, so this command alone will not show it; the whole run with --jobs 1 will"


def _declaration(track: Track) -> str:
    failures = track.failures
    raises = any(f.status == "error" or "returned" in f.reason for f in failures)
    small = [failure.case for failure in failures if element_count(failure.case) <= 2**20]
    try:
        arguments = small, {failure.cause for failure in failures}, raises
        return (
            str(track.worker.call("right_declaration", *arguments, patience=_DECLARATION_PATIENCE))
            if small
            else ""
        )
    except (WorkerLost, Unavailable):
        return ""


def command(track: Track, case: Case) -> str:
    request, words = track.request, ["rope-bench", "verify", "-b", track.spec.text]
    for flag, value in (
        ("--device", request.device),
        ("--arithmetic", request.arithmetic),
        ("--angles", request.angles),
    ):
        words += [flag, value] if value else []
    return shlex.join([*words, "--case", case_text(case)])
