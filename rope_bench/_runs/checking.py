"""One case checked and, if it fails, diagnosed."""

from collections import Counter

from rope_bench._cases.case import Case, element_count
from rope_bench._cases.resolve import vary
from rope_bench._errors import Unavailable
from rope_bench._workers.messages import Result, WorkerLost
from rope_bench._workers.worker import Worker

STATE = "its result depends on earlier calls: the same case passes in a fresh process"
_CONFIRMATIONS = 4
_DIAGNOSIS_PATIENCE = 3.0
_ELEMENTS_PER_TIMEOUT = 2**26


def patience(case: Case) -> float:
    """A large case gets longer, as the harness's own checks take part of the time."""
    return 1.0 + element_count(case) / _ELEMENTS_PER_TIMEOUT


def checked(worker: Worker, case: Case, repeat: bool = True) -> Result:
    try:
        result: Result = worker.call("check", case, repeat, patience=patience(case))
    except WorkerLost as lost:
        return lost.result
    except Unavailable as error:
        return Result("crash", f"a fresh worker could not open it: {error}", "unknown")
    return result


def checked_afresh(worker: Worker, case: Case) -> Result:
    fresh = worker.fresh()
    try:
        return checked(fresh, case)
    finally:
        fresh.close()


class Checker:
    """Shared by the workers of one backend."""

    def __init__(self) -> None:
        self._confirmed: Counter[object] = Counter()
        self._stateful = False

    def result(self, worker: Worker, case: Case, repeat: bool = True) -> Result:
        result = checked(worker, case, repeat)
        if result.status not in ("fail", "error"):
            return result
        try:
            explanation = worker.call("diagnose", case, patience=_DIAGNOSIS_PATIENCE * patience(case))[1]
        except WorkerLost as lost:
            # A simpler case crashed, which may itself say what is wrong.
            explanation = lost.result.cause, lost.result.reason
            explanation = explanation if lost.result.cause != "unknown" else None
        result.cause, sentence = explanation or ("unknown", "")
        if result.cause not in ("state", "aliasing") and self._is_stale_state(worker, case, result):
            result.cause, sentence = "state", STATE
        if sentence and result.reason not in sentence:
            result.reason = f"{sentence} ({result.reason})"
        elif sentence:
            result.reason = sentence
        return result

    def _is_stale_state(self, worker: Worker, case: Case, result: Result) -> bool:
        """Fresh processes are costly, so a cause is trusted once a few of its failures recur in one."""
        kind = (result.cause, result.status)
        if not worker.isolated or (self._confirmed[kind] >= _CONFIRMATIONS and not self._stateful):
            return False
        alone = vary(case, calls="once") or case
        if checked_afresh(worker, alone).status == "pass":
            self._stateful = True
            return True
        self._confirmed[kind] += 1
        return False
