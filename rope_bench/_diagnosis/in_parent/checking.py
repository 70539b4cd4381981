"""One case checked and, if it fails, diagnosed."""

import contextlib
from collections import Counter, defaultdict
from dataclasses import replace

from rope_bench._cases.case import (
    ASSUMPTIONS,
    BY_A_MODEL,
    CASTS,
    CONSTANT_POSITIONS,
    MIXED_LAYOUTS,
    Case,
    element_count,
    is_sparse,
    stage_elements,
)
from rope_bench._cases.resolve import vary
from rope_bench._cases.scaling import table_entries
from rope_bench._diagnosis.assumptions import explain_assumption, layout_trait
from rope_bench._errors import Unavailable
from rope_bench._results.records import FAILING, MISUSES, RACES, Symptom
from rope_bench._workers.messages import Result, WorkerLost
from rope_bench._workers.worker import Worker

STATE_KEY, STATE = "not-in-a-fresh-process", "its result depends on earlier calls"
DIAGNOSIS_PATIENCE = 3.0
_RERUN_AFRESH = (1, 4, 32, 256)
_LARGE_ELEMENTS = 2**25
_ELEMENTS_PER_TIMEOUT = 2**26
_STRIDED = ("expanded", "heads-first", "padded", "seq-slice", "strided", *MIXED_LAYOUTS)


def is_large(case: Case) -> bool:
    """Whether it should have the device's memory to itself."""
    elements = max(element_count(case), stage_elements(case), table_entries(case))
    return elements > _LARGE_ELEMENTS or is_sparse(case)


def patience(case: Case) -> float:
    """A large case gets longer, as the harness's own checks take part of the time."""
    return 1.0 + (element_count(case) + stage_elements(case) + table_entries(case)) / _ELEMENTS_PER_TIMEOUT


def checked(worker: Worker, case: Case, repeat: bool = True) -> Result:
    """Raises Unavailable if the backend finds that it cannot run here, which says nothing of this case."""
    try:
        return worker.check(case, repeat, patience(case))
    except WorkerLost as lost:
        return lost.result


def checked_afresh(worker: Worker, case: Case) -> Result:
    with contextlib.closing(worker.fresh()) as fresh:
        return checked(fresh, case)


class Checker:
    """Shared by the workers of one backend."""

    def __init__(self) -> None:
        self._failures: Counter[object] = Counter()
        self._afresh: defaultdict[object, list[Symptom | None]] = defaultdict(list)

    def result(self, worker: Worker, case: Case) -> Result:
        # Only in a fresh process is the call under inference mode really the first.
        if case.calls == "inference" and worker.isolated:
            with contextlib.closing(worker.fresh()) as fresh:
                return self._result(fresh, case)
        return self._result(worker, case)

    def _result(self, worker: Worker, case: Case) -> Result:
        result = checked(worker, case)
        may_assume = result.status in FAILING and result.symptom not in RACES
        if may_assume and (assumed := _assumed(worker, case, result)):
            return assumed
        if result.status == "crash":
            return _with_layout(worker, case, result)
        if result.status not in ("fail", "error"):
            return result
        diagnosed = _diagnosed(worker, case, result)
        if diagnosed.cause == "state" and _needs_no_loop(worker, case, result):
            reason = f"it {result.reason}. That step is wrong as a first call too"
            return replace(result, cause="unknown", reason=reason)
        if diagnosed.cause != "state" and (afresh := self._if_stale(worker, case, diagnosed)):
            reason = f"{STATE} ({result.reason})"
            return replace(result, cause="state", key=STATE_KEY, symptom=afresh, reason=reason)
        return diagnosed

    def _if_stale(self, worker: Worker, case: Case, result: Result) -> Symptom | None:
        """Its symptom, if its first call is right in a fresh process. That is costly, so answers are kept."""
        # A race may pass by luck.
        if not worker.isolated or result.cause == "aliasing":
            return None
        self._failures[kind := (result.cause, result.status)] += 1
        answers = self._afresh[kind]
        if len(set(answers)) == 1 and self._failures[kind] not in _RERUN_AFRESH:
            return answers[0]
        fresh = checked_afresh(worker, vary(case, calls="once") or case)
        stale = Symptom.STALE if fresh.symptom == Symptom.STALE else None
        answers.append(Symptom.EARLIER_CALLS if fresh.status == "pass" else stale)
        return answers[-1]


def _needs_no_loop(worker: Worker, case: Case, failure: Result) -> bool:
    """A step of a decoding loop can be wrong for its own inputs, whatever came before it."""
    if not (failure.wrong_step and worker.isolated):
        return False
    with contextlib.closing(worker.fresh()) as fresh:
        return bool(fresh.try_asking(lambda service: service.step_is_wrong_alone(case, failure.wrong_step)))


def assumption_of(case: Case, symptom: object) -> str:
    """The one that a failure shows, if any."""
    if symptom == Symptom.ASSUMED_ARGUMENTS:
        return ASSUMPTIONS[case.arguments]
    return CONSTANT_POSITIONS if symptom == Symptom.ASSUMED_POSITIONS else ""


def _assumed(worker: Worker, case: Case, failure: Result) -> Result | None:
    """The failure, explained, if it only breaks an assumption that the kernel could declare."""
    plain = vary(case, arguments="plain") if case.arguments != "plain" else None
    without = checked(worker, plain) if plain else None
    if without and (without.status == "pass" or without.symptom == Symptom.PAST_THE_BOUND):
        symptom = Symptom.ASSUMED_ARGUMENTS
        if case.arguments in BY_A_MODEL:
            return replace(_in_a_model(worker, case, failure), symptom=symptom)
    elif failure.symptom in MISUSES and worker.try_asking(
        lambda service: service.passes_with_constant_positions(case), patience(case)
    ):
        symptom = Symptom.ASSUMED_POSITIONS
    else:
        return None
    found = explain_assumption(assumption_of(case, symptom))
    reason = f"{found.sentence} ({failure.reason})"
    return replace(failure, cause=found.cause, key=found.key, symptom=symptom, reason=reason)


def _in_a_model(worker: Worker, case: Case, failure: Result) -> Result:
    """The probes say what a cast or a spelling does to it, as that takes many forms."""
    diagnosed = _diagnosed(worker, case, failure)
    if case.arguments not in CASTS or diagnosed.cause == "angle-precision":
        return diagnosed
    # Even a cast to float32 drops the sines of a complex table. If that one does no harm, it is rounding.
    wide = vary(case, dtype="float32")
    loses_more = wide is not None and checked(worker, wide).status in FAILING
    return replace(diagnosed, cause="state" if loses_more else "angle-precision")


def _diagnosed(worker: Worker, case: Case, failure: Result) -> Result:
    waiting = DIAGNOSIS_PATIENCE * patience(case)
    try:
        if found := worker.ask(lambda service: service.investigator.about(case), waiting):
            return replace(failure, cause=found.cause, key=found.key, reason=found.sentence)
    except WorkerLost as lost:
        # A simpler case crashed, which may itself say what is wrong.
        if lost.result.cause and lost.result.cause != "unknown":
            reason = f"on a simpler case than this one, {lost.result.reason} ({failure.reason})"
            return replace(failure, cause=lost.result.cause, reason=reason)
    except Unavailable:
        pass
    return replace(failure, cause="unknown")


def _with_layout(worker: Worker, case: Case, crash: Result) -> Result:
    """Wrong strides can lead outside a buffer, and then they are the cause."""
    if crash.cause == "out-of-bounds" and case.layout in _STRIDED:
        plain = vary(case, layout="contiguous")
        if plain and checked(worker, plain).status == "pass":
            return Result("crash", f"when {layout_trait(case)}, {crash.reason}", "layout")
    return crash
