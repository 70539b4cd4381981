"""Each fault taken through a suite's cases, until it has failed a few."""

import contextlib
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Literal

import msgspec

from rope_bench._bindings.spec import Spec
from rope_bench._cases.case import Case, element_count
from rope_bench._cases.grid import Grid
from rope_bench._cases.suite import load_suite
from rope_bench._diagnosis.in_parent.checking import Checker, is_large, patience
from rope_bench._diagnosis.in_parent.findings import Failure, grouped
from rope_bench._errors import Unavailable, UnknownDevice, UsageError
from rope_bench._results.records import FAILING, Cause, Symptom
from rope_bench._runs.request import Request
from rope_bench._timing.summary import FEWEST_SAMPLES
from rope_bench._workers.forkserver import ForkServer, fork_server
from rope_bench._workers.messages import Failed, Opening, Result
from rope_bench._workers.worker import PLANNING_PATIENCE, Worker, waiting_threads

_CASES_AFTER_A_FAILURE = 40
_CASES_FOR_A_TWIN = 60
_SLOW_ELEMENTS = 2**20
_TIMED = Grid("timed", {"batch": (1,), "seq": (512,), "heads": (8,), "k_heads": (2,), "head_dim": (64,)})
_device_memory = threading.Lock()


class Fault(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str  # as in `-b fault:NAME`
    kind: str
    cause: Cause  # what a diagnosis should name
    description: str
    device: Literal["cpu", "gpu"] | None = None  # the only kind on which it can run
    limits: bool = False  # it shows only on cases like those of the `limits` suite
    timed: bool = False  # it shows only while it is timed
    twin: str = ""  # a kernel that does the same thing rightly, and must pass


def planted_faults(names: Sequence[str] = ()) -> list[Fault]:
    """Those named, or all that installed packages offer."""
    listed = [fault for entry in entry_points(group="rope_bench.faults") for fault in entry.load()]
    known = {fault.name: fault for fault in msgspec.convert(listed, list[Fault])}
    for name in names:
        if name not in known:
            raise UsageError.unknown("fault", name, known)
    return [known[name] for name in dict.fromkeys(names) or known]


@dataclass(frozen=True)
class Audited:
    fault: Fault
    not_run: str = ""  # why it cannot run here
    named: Cause | None = None  # the main finding's cause; None if no case failed
    allclose_catches: bool | None = None  # None if it was not asked
    false_alarm: str = ""  # why its correct twin failed


def audit(
    request: Request, faults: Sequence[Fault], allclose: bool, on_each: Callable[[Audited], None]
) -> list[Audited]:
    """With no suite in the request, each fault gets `standard`; one of size gets only its `limits`."""
    unknown: list[UnknownDevice] = []

    def one(fault: Fault) -> Audited:
        grids = request.selection.grids or load_suite("limits" if fault.limits else "standard").grids
        try:
            audited = _audited(request, fault, [_TIMED] if fault.timed else grids, server, allclose)
        except Unavailable as error:
            audited = Audited(fault, not_run=str(error))
            if isinstance(error, UnknownDevice):
                unknown.append(error)
        on_each(audited)
        return audited

    # While one of these fills the device, no other worker can open it.
    alone = [fault for fault in faults if fault.limits or fault.timed]
    with waiting_threads(request.worker_count) as pool, fork_server() as server:
        found = {a.fault: a for a in pool.map(one, [f for f in faults if f not in alone])}
        found |= {fault: one(fault) for fault in alone}
    if unknown and all(found[fault].not_run for fault in faults if fault.device != "cpu"):
        raise unknown[0]
    return [found[fault] for fault in faults]


def _audited(
    request: Request, fault: Fault, grids: Sequence[Grid], server: ForkServer | None, allclose: bool
) -> Audited:
    device = "cpu" if fault.device == "cpu" else request.device

    def worker_of(name: str) -> "contextlib.closing[Worker]":
        # A fault of size runs alone, so it may have every core.
        opening = Opening(Spec(name, f"fault:{name}"), device, threads=None if fault.limits else 1)
        return contextlib.closing(Worker(server, opening, request.timeout))

    with worker_of(fault.name) as worker:
        worker.discover()
        # The grids that are crossed three ways take a second to plan, and most faults show before them.
        cases = _in_turns(worker, [grid for grid in grids if not grid.budget])
        crossed = _planned_later(worker, [grid for grid in grids if grid.budget])
        quick = [case for case in cases if not _is_slow(case)]
        waiting = itertools.chain(quick, crossed, cases[len(quick) :])
        failures, since_first, no_room = list[Failure](), 0, ""
        for case, result in _results(worker, fault, waiting):
            since_first += bool(failures)
            if result.status in FAILING:
                cause, key = result.cause or "unknown", result.key
                failures.append(Failure(case, result.status, cause, key, result.reason, result.symptom))
            no_room = result.reason if result.status == "unsupported" else no_room
            if len(failures) == request.max_failures or since_first == _CASES_AFTER_A_FAILURE:
                break
        if no_room and not failures:
            raise Unavailable(no_room)
        # A case that passed has no wrong element for allclose to find.
        open_cases = itertools.chain((failure.case for failure in failures), waiting)
        caught = any(_allclose_rejects(worker, case) for case in open_cases) if allclose else None
    with worker_of(fault.twin) as worker:
        if fault.twin:
            worker.discover()
        shown = dict.fromkeys([*(f.case for f in failures), *cases[:_CASES_FOR_A_TWIN]] if fault.twin else ())
        results = [result for _, result in _results(worker, fault, list(shown))]
        if results and all(result.status == "unsupported" for result in results):
            raise Unavailable(results[0].reason)
        alarm = next((result for result in results if result.status in FAILING), None)
    named = grouped(failures)[0][0].cause if failures else None
    return Audited(fault, named=named, allclose_catches=caught, false_alarm=alarm.reason if alarm else "")


def _results(worker: Worker, fault: Fault, cases: Iterable[Case]) -> Iterator[tuple[Case, Result]]:
    checker = Checker()
    for case in cases:
        with _room_for(worker, case):
            result = checker.result(worker, case)
            if fault.timed and result.status == "pass":
                result = _timed(worker, case) or result
                worker.try_asking(lambda service: service.release())
        if result.symptom != Symptom.PAST_THE_BOUND:
            yield case, result


def _planned_later(worker: Worker, grids: Sequence[Grid]) -> Iterator[Case]:
    yield from _in_turns(worker, grids)


def _is_slow(case: Case) -> bool:
    return is_large(case) or element_count(case) > _SLOW_ELEMENTS


def _timed(worker: Worker, case: Case) -> Result | None:
    """The failure, if there is one."""
    try:
        worker.ask(lambda service: service.start_timing(case, "cold"))
        for _ in range(FEWEST_SAMPLES):
            worker.ask(lambda service: service.bench.sample())
        worker.ask(lambda service: service.bench.conclude())
    except Failed as failed:
        return failed.result
    return None


def _in_turns(worker: Worker, grids: Sequence[Grid]) -> list[Case]:
    """The supported cases, one from each grid in turn, so that every hazard comes early. Slow ones wait."""
    drawn, turn = Counter[str](), {}
    for case, grid, unsupported, _ in worker.ask(lambda service: service.plan(grids), PLANNING_PATIENCE):
        if not unsupported:
            drawn[grid] += 1
            turn[case] = drawn[grid]
    return sorted(turn, key=lambda case: (is_large(case), _is_slow(case), turn[case]))


@contextlib.contextmanager
def _room_for(worker: Worker, case: Case) -> Iterator[None]:
    """Large cases run one at a time, and slow ones give their memory back to the other workers."""
    with _device_memory if is_large(case) else contextlib.nullcontext():
        yield
        if element_count(case) > _SLOW_ELEMENTS:
            worker.try_asking(lambda service: service.release())


def _allclose_rejects(worker: Worker, case: Case) -> bool:
    """A crash or a hang counts for it."""
    with _room_for(worker, case):
        return worker.try_asking(lambda service: service.allclose_rejects(case), patience(case)) is not False
