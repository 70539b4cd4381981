"""Each workload verified on every backend, then timed on all of them in turn."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from rope_bench._cases.case import element_count
from rope_bench._runs.checking import Checker, patience
from rope_bench._runs.request import Request
from rope_bench._runs.track import Task, Track
from rope_bench._timing.summary import FEWEST_SAMPLES, Sample, TimingSetup, is_settled, timing_columns
from rope_bench._workers.messages import Result, WorkerLost

INTERPRETED = "interpreted kernels are never timed"
_SETUP_PATIENCE = 5.0


@dataclass
class _Entrant:
    track: Track
    task: Task
    result: Result
    setup: TimingSetup | None = None
    samples: list[Sample] = field(default_factory=list)


def time_tracks(request: Request, tracks: Sequence[Track]) -> None:
    checkers = {track: Checker() for track in tracks}
    for workload in _workloads(tracks):
        start = time.monotonic()
        entrants = [_enter(track, task, checkers[track]) for track, task in workload if not track.stopped]
        _sample_in_turn([entrant for entrant in entrants if entrant.setup], request.seconds)
        for entrant in entrants:
            columns = {"cache": request.cache}
            if entrant.setup:
                columns |= timing_columns(entrant.setup, entrant.samples)
            entrant.result.columns |= columns
            entrant.track.record(entrant.task, entrant.result, time.monotonic() - start)
            if entrant.result.status == "pass":
                with contextlib.suppress(WorkerLost):
                    entrant.track.worker.call("release")


def _workloads(tracks: Sequence[Track]) -> list[list[tuple[Track, Task]]]:
    """The n-th case of a grid is the same workload on every backend, in the form that each one takes."""
    workloads: dict[tuple[str, int], list[tuple[Track, Task]]] = {}
    for track in tracks:
        places, counts = [], Counter[str]()
        for planned in track.plan:
            counts[planned.grid] += 1
            places.append((planned.grid, counts[planned.grid]))
        for task in track.tasks:
            workloads.setdefault(places[task.ordinal], []).append((track, task))
    return list(workloads.values())


def _enter(track: Track, task: Task, checker: Checker) -> _Entrant:
    case = task.planned.case
    reason = INTERPRETED if track.description.interpreted else task.planned.unsupported
    if reason or not element_count(case):
        return _Entrant(track, task, Result("unsupported", reason or "an empty tensor has nothing to time"))
    entrant = _Entrant(track, task, checker.result(track.worker, case))
    if entrant.result.status == "pass" and entrant.result.interpreted:
        entrant.result = Result("unsupported", INTERPRETED, interpreted=True)
    elif entrant.result.status == "pass":
        try:
            cold = track.request.cache == "cold"
            reply = track.worker.call("start_timing", case, cold, patience=_SETUP_PATIENCE * patience(case))
        except WorkerLost as lost:
            reply = lost.result
        if isinstance(reply, Result):
            entrant.result = reply
        else:
            entrant.setup = reply
    return entrant


def _sample_in_turn(entrants: list[_Entrant], seconds: float) -> None:
    """All stay until all are settled, so that drift hits them alike."""
    deadline, rounds = time.monotonic() + seconds * len(entrants), 0
    while entrants and (rounds < FEWEST_SAMPLES or time.monotonic() < deadline):
        if all(is_settled(entrant.samples) for entrant in entrants):
            break
        for entrant in entrants:
            try:
                entrant.samples.append(entrant.track.worker.call("sample"))
            except WorkerLost as lost:
                entrant.result, entrant.setup = lost.result, None
        entrants, rounds = [entrant for entrant in entrants if entrant.setup], rounds + 1
