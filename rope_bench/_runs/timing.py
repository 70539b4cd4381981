"""Each workload verified on every backend, then timed on all of them in turn."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rope_bench._cases.case import element_count
from rope_bench._errors import Unavailable
from rope_bench._results.records import Symptom
from rope_bench._runs.checking import Checker, patience
from rope_bench._runs.request import Request
from rope_bench._runs.track import Task, Track
from rope_bench._timing.summary import FEWEST_SAMPLES, Sample, TimingSetup, is_settled, timing_columns
from rope_bench._workers.messages import Result, WorkerLost

INTERPRETED = "interpreted kernels are never timed"
_TIMING_PATIENCE = 5.0


@dataclass
class _Entrant:
    track: Track
    task: Task
    result: Result
    setup: TimingSetup | None = None
    samples: list[Sample] = field(default_factory=list)

    def ask(self, method: str, *arguments: object) -> Any:
        """A step of the timing. If that fails, the failure is its result, and it has no time."""
        try:
            waiting = _TIMING_PATIENCE * patience(self.task.planned.case)
            reply = self.track.worker.call(method, *arguments, patience=waiting)
        except WorkerLost as lost:
            reply = lost.result
        if not isinstance(reply, Result):
            return reply
        self.result, self.setup = reply, None
        return None


def time_tracks(request: Request, tracks: Sequence[Track]) -> None:
    checkers = {track: Checker(request.strict) for track in tracks}
    for workload in _workloads(tracks):
        start = time.monotonic()
        entrants = []
        for track, task in workload:
            try:
                entrants += [] if track.stopped else [_enter(track, task, checkers[track])]
            except Unavailable as error:
                track.give_up_for(error)
        _sample_in_turn([entrant for entrant in entrants if entrant.setup], request.seconds)
        for entrant in entrants:
            columns = {"cache": request.cache}
            if entrant.setup:
                columns |= timing_columns(entrant.setup, entrant.samples)
            entrant.result.columns |= columns
            entrant.track.record(entrant.task, entrant.result, time.monotonic() - start)
            if entrant.result.status == "pass" or entrant.result.symptom == Symptom.TIMED:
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
        entrant.setup = entrant.ask("start_timing", case, track.request.cache)
    return entrant


def _sample_in_turn(entrants: list[_Entrant], seconds: float) -> None:
    """Every backend is sampled until all have settled, so that drift affects them alike."""
    deadline, rounds = time.monotonic() + seconds * len(entrants), 0
    while entrants and (rounds < FEWEST_SAMPLES or time.monotonic() < deadline):
        if all(is_settled(entrant.samples) for entrant in entrants):
            break
        for entrant in entrants:
            if sample := entrant.ask("sample"):
                entrant.samples.append(sample)
        entrants, rounds = [entrant for entrant in entrants if entrant.setup], rounds + 1
    for entrant in entrants:
        entrant.ask("conclude_timing")
