"""Each fault taken through a suite's cases, until it has failed a few."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rope_bench._audit.catalogue import Fault
from rope_bench._bindings.spec import Spec
from rope_bench._cases.case import Case
from rope_bench._cases.grid import Grid
from rope_bench._cases.planning import Planned
from rope_bench._cases.suite import load_suite
from rope_bench._errors import Unavailable
from rope_bench._results.records import FAILING, Cause
from rope_bench._runs.checking import Checker, is_large, patience
from rope_bench._runs.findings import grouped
from rope_bench._runs.request import Request
from rope_bench._runs.track import Failure
from rope_bench._workers.forkserver import ForkServer, fork_server
from rope_bench._workers.messages import Opening, WorkerLost
from rope_bench._workers.worker import Worker

_CASES_AFTER_A_FAILURE = 40
_device_memory = threading.Lock()


@dataclass(frozen=True)
class Audited:
    fault: Fault
    not_run: str = ""  # why it cannot run here
    named: Cause | None = None  # the main finding's cause; None if no case failed
    allclose_catches: bool = False


def audit(request: Request, faults: Sequence[Fault], on_each: Callable[[Audited], None]) -> list[Audited]:
    """With no suite in the request, each fault gets `standard`, or `limits` if it shows only there."""
    pool = ThreadPoolExecutor(request.worker_count)

    def one(fault: Fault) -> Audited:
        grids = request.selection.grids or load_suite("limits" if fault.limits else "standard").grids
        on_each(audited := _audited(request, fault, grids, server))
        return audited

    try:
        with fork_server() as server:
            return list(pool.map(one, faults))
    finally:
        # On Ctrl-C the threads end as their workers are killed.
        pool.shutdown(wait=False, cancel_futures=True)


def _audited(request: Request, fault: Fault, grids: Sequence[Grid], server: ForkServer | None) -> Audited:
    device = "cpu" if fault.device == "cpu" else request.device
    opening = Opening(Spec(fault.name, f"fault:{fault.name}"), device, threads=1)
    with contextlib.closing(Worker(server, opening, request.timeout)) as worker:
        try:
            cases = _in_turns(worker.plan(grids))
        except Unavailable as error:
            return Audited(fault, not_run=str(error))
        checker, failures, since_first = Checker(), list[Failure](), 0
        while cases and len(failures) != request.max_failures and since_first < _CASES_AFTER_A_FAILURE:
            since_first += bool(failures)
            with _room_for(case := cases.pop(0)):
                result = checker.result(worker, case)
            if result.status in FAILING:
                failures.append(Failure(case, result.status, result.cause, result.reason, result.symptom))
        # A case that passed has no wrong element for allclose to find.
        caught = any(_allclose_rejects(worker, case) for case in [f.case for f in failures] + cases)
    named = grouped(failures)[0][0].cause if failures else None
    return Audited(fault, named=named, allclose_catches=caught)


def _in_turns(plan: Sequence[Planned]) -> list[Case]:
    """The supported cases, one from each grid in turn, so that every hazard comes early."""
    drawn, turn = Counter[str](), {}
    for case, grid, unsupported in plan:
        if not unsupported:
            drawn[grid] += 1
            turn[case] = drawn[grid]
    return sorted(turn, key=lambda case: (is_large(case), turn[case]))


def _room_for(case: Case) -> contextlib.AbstractContextManager[object]:
    """Large cases run one at a time."""
    return _device_memory if is_large(case) else contextlib.nullcontext()


def _allclose_rejects(worker: Worker, case: Case) -> bool:
    try:
        with _room_for(case):
            return bool(worker.call("allclose_rejects", case, patience=patience(case)))
    except WorkerLost:
        return True
