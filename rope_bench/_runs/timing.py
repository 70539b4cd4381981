"""Each workload verified on every backend, then timed on all of them in turn."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from rope_bench._cases.case import element_count
from rope_bench._diagnosis.in_parent.checking import is_large, patience
from rope_bench._errors import Unavailable
from rope_bench._results.records import METHOD, Symptom
from rope_bench._runs.request import Request
from rope_bench._runs.track import Task, Track
from rope_bench._timing.summary import FEWEST_SAMPLES, Sample, TimingSetup, is_settled, timing_columns
from rope_bench._workers.messages import Failed, Result
from rope_bench._workers.worker import waiting_threads

if TYPE_CHECKING:
    from rope_bench._workers.service import Service

_Answer = TypeVar("_Answer")
INTERPRETED = "interpreted kernels are never timed"
_TIMING_PATIENCE = 5.0
_WARM_UP_SECONDS = 0.1


@dataclass
class _Entrant:
    """One backend's part in one workload."""

    track: Track
    task: Task
    result: Result | None = None  # None if the backend turns out not to run here
    setup: TimingSetup | None = None
    samples: list[Sample] = field(default_factory=list)
    seconds: float = 0.0  # its own, for which a crash or a hang is charged

    @contextlib.contextmanager
    def _own_turn(self) -> Iterator[None]:
        """If a step of the timing fails, that is its result, and it has no time."""
        start = time.monotonic()
        try:
            yield
        except Failed as failed:
            self.result, self.setup = failed.result, None
        except Unavailable as error:
            self.result = self.setup = None
            self.track.give_up_for(error)
        self.seconds += time.monotonic() - start

    def enter(self) -> None:
        """Verify the case, and set up its timing if it passes."""
        case = self.task.planned.case
        reason = INTERPRETED if self.track.description.interpreted else self.task.planned.unsupported
        if reason or not element_count(case):
            self.result = Result("unsupported", reason or "an empty tensor has nothing to time")
            return
        with self._own_turn():
            self.result = self.track.checker.result(self.track.worker, case)
            if self.result.status == "pass" and self.result.interpreted:
                self.result = Result("unsupported", INTERPRETED, interpreted=True)
        if self.result and self.result.status == "pass":
            cache = self.track.request.cache
            self.setup = self.ask(lambda service: service.start_timing(case, cache))

    def sample(self) -> Sample | None:
        return self.ask(lambda service: service.bench.sample())

    def ask(self, step: "Callable[[Service], _Answer]") -> _Answer | None:
        with self._own_turn():
            return self.track.worker.ask(step, _TIMING_PATIENCE * patience(self.task.planned.case))
        return None

    def finish(self) -> None:
        if self.result is None:
            return
        self.result.columns |= {"cache": self.track.request.cache, "method": METHOD}
        if self.setup:
            self.result.columns |= timing_columns(self.setup, self.samples)
        self.track.record(self.task, self.result, self.seconds)

    def release(self) -> None:
        if self.result and (self.result.status == "pass" or self.result.symptom == Symptom.TIMED):
            self.track.worker.try_asking(lambda service: service.release())


def time_tracks(request: Request, tracks: Sequence[Track]) -> None:
    for workload in _workloads(tracks):
        entrants = [_Entrant(track, task) for track, task in workload if not track.stopped]
        large = any(is_large(task.planned.case) for _, task in workload)
        _side_by_side(_Entrant.enter, entrants, 1 if large else request.worker_count)
        _sample_in_turn([entrant for entrant in entrants if entrant.setup], request.seconds)
        for entrant in entrants:
            entrant.finish()
        _side_by_side(_Entrant.release, entrants, request.worker_count)


def _side_by_side(step: Callable[[_Entrant], None], entrants: Sequence[_Entrant], threads: int) -> None:
    """For the steps that no clock watches."""
    if threads == 1:
        for entrant in entrants:
            step(entrant)
    else:
        with waiting_threads(threads) as pool:
            list(pool.map(step, entrants))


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


def _sample_in_turn(entrants: list[_Entrant], seconds: float) -> None:
    """Every backend is sampled until all have settled, so that drift affects them alike."""
    warm = time.monotonic() + _WARM_UP_SECONDS
    while entrants and time.monotonic() < warm:
        entrants = [entrant for entrant in entrants if entrant.sample()]
    deadline, rounds = time.monotonic() + seconds * len(entrants), 0
    while entrants and (rounds < FEWEST_SAMPLES or time.monotonic() < deadline):
        if all(is_settled(entrant.samples) for entrant in entrants):
            break
        for entrant in entrants:
            if sample := entrant.sample():
                entrant.samples.append(sample)
        entrants, rounds = [entrant for entrant in entrants if entrant.setup], rounds + 1
    for entrant in entrants:
        entrant.ask(lambda service: service.bench.conclude())
