"""One case and a copy of the same bytes, set up for sampling. docs/timing.md states the method."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter

from rope_bench._cases.case import Case, stage_elements, stages_of
from rope_bench._checks.session import case_context
from rope_bench._checks.subject import Subject
from rope_bench._devices import GRAPH_TIMER, HOST_TIMER
from rope_bench._devices.blame import KernelRaised, kernel_code
from rope_bench._devices.runtime import Launch, Layer, run_all, steps_of
from rope_bench._stages.operation import Operation
from rope_bench._timing.sets import BufferSets, WrongWhileTimed
from rope_bench._timing.summary import Sample, TimingSetup

_FEWEST_CACHES, _LEAD_IN_CACHES = 4, 2
# Where a buffer lies in a GPU's memory moves a kernel's time by a percent or so, so a sample spans many.
_MEMORY_SHARE = 1 / 48
_MOST_LAYERS = 32
# Where the position and its table row lie moves a time by up to 0.3 µs, so a sample has several of each.
_MODELS, _FEWEST_LAYERS = 4, 8
_MOST_TABLE_BYTES = 2**30
_MOST_STAGE_ELEMENTS = {
    "cpu": 2**26,
    "gpu": 2**31,
}  # of the caches of all sets
_FLOOR_BYTES = 2**24  # past this, the least launch is a small part of any time
_HOST_CALLS = 16
_SHORTEST_US = 0.01  # a disturbed difference of two times can be under 0


def _weight_bytes(case: Case) -> int:
    """Of the projections before and after attention, in 16 bits, in a model that is as wide as q's heads."""
    width = case.heads * case.head_dim
    return 2 * width * (2 * width + 2 * case.k_heads * case.head_dim)


class _Fastest:
    """Of several clocks. It is chosen at the first sample, when no other backend is using the device."""

    def __init__(self, clocks: Iterable[Callable[[], float]]) -> None:
        self._clocks = list(clocks)

    def __call__(self) -> float:
        if len(self._clocks) > 1:
            self._clocks = [min(self._clocks, key=lambda clock: statistics.median(clock() for _ in range(3)))]
        return self._clocks[0]()


class Bench:
    """Raises WrongWhileTimed, whenever a timed launch has not done its work. Setting up reads no clock."""

    def __init__(self, subject: Subject, case: Case, cache: str) -> None:
        self._subject, self._runtime = subject, subject.runtime
        self._operation = operation = Operation(case, subject.device, on_device=True)
        size = operation.needed_bytes()
        # A workload that is larger than the cache pushes its own inputs out.
        self._fresh = fresh = cache == "model" and size <= self._runtime.cache_bytes
        self._lead_in, count = self._set_counts(max(size, 1))
        models = self._model_count(count - self._lead_in)
        # The copy comes first, so that a fault in the timer itself is not blamed on the kernel.
        self._copy = self._floor = None
        if all(spec.like_a_copy for spec in stages_of(case)):
            ways = zip(*(self._copies(size // 2) for _ in range(count)), strict=True)
            self._copy = _Fastest(self._stopwatch([self._self_fed(way)])[1] for way in ways)
        if self._runtime.kind == "gpu" and size <= _FLOOR_BYTES:
            least = self._runtime.least_launches()
            self._floor = _Fastest(self._stopwatch([self._self_fed([way] * count)])[1] for way in least)
        depth = self._lead_in + (count - self._lead_in) // models
        self._sets = BufferSets(subject, operation, models, depth)
        with self._kernel_code():
            timer, self._kernel = self._stopwatch(self._sets.prepared(fresh))
        self._sets.replayed = timer == GRAPH_TIMER
        self.setup = TimingSetup(timer, size, self._ceiling())

    def sample(self) -> Sample:
        kernel_us = self._kernel_us()
        self._sets.spot_check()
        with self._kernel_code():
            host_us = kernel_us if self.setup.timer == HOST_TIMER else self._host_us()
        floor_us = self._floor() if self._floor else None
        copy_us = self._copy() if self._copy else None
        return Sample(kernel_us, copy_us, host_us, self._subject.device.throttled(), floor_us)

    def conclude(self) -> None:
        """One more sample, with a whole set judged."""
        if replaced := self._subject.device.replaced_timer():
            raise WrongWhileTimed(f"it replaces {replaced}")
        self._kernel_us()
        self._sets.check_whole()

    def _kernel_us(self) -> float:
        self._sets.refill()
        with self._kernel_code():
            self._sets.run_forward_passes()
            return self._kernel()

    @contextlib.contextmanager
    def _kernel_code(self) -> Iterator[None]:
        try:
            with case_context(self._operation), kernel_code():
                yield
        except KernelRaised as raised:
            raise WrongWhileTimed(f"it raises {self._sets.words_for(raised.error)}", raised=True) from None

    def _set_counts(self, size: int) -> tuple[int, int]:
        """How many sets run before the clock starts, and how many there are in all."""
        cache, on_gpu = self._runtime.cache_bytes, self._runtime.kind == "gpu"
        # A CPU is slow enough to time over a few launches.
        total = (
            max(_FEWEST_CACHES * cache, _MEMORY_SHARE * self._runtime.memory_bytes) if on_gpu else cache / 8
        )
        room = _MOST_STAGE_ELEMENTS[self._runtime.kind] // (stage_elements(self._operation.case) + 1)
        count = min(math.ceil(total / size), _MOST_LAYERS, max(room, 1))
        if self._fresh:
            return 1, count + 1  # the first brings in the kernel's code, and what the layers share
        count = min(count, self._most_tables())
        if not on_gpu:
            return 0, count
        return min(math.ceil(_LEAD_IN_CACHES * cache / size), count // 2), count

    def _model_count(self, layers: int) -> int:
        if not self._fresh or self._runtime.kind != "gpu":
            return 1
        return max(1, min(_MODELS, layers // _FEWEST_LAYERS, self._most_tables()))

    def _most_tables(self) -> int:
        tables = [operand for operand in self._operation.operands.values() if operand.follows == "tables"]
        table_bytes = sum(table.size * table.dtype.itemsize for table in tables if table.needed)
        return max(1, _MOST_TABLE_BYTES // (table_bytes + 1))

    def _self_fed(self, launches: Sequence[Launch]) -> list[Layer]:
        """A launch of our own can be its own producer."""
        return [Layer(launch, launch if self._fresh else None) for launch in launches]

    def _copies(self, size: int) -> Sequence[Launch]:
        """A kernel in place needs half as much of the cache as a copy, so there the copy is in place too."""
        in_place = self._fresh and self._operation.case.inplace
        return (in_place and self._runtime.copies_in_place(size)) or self._runtime.copies(size)

    def _ceiling(self) -> float:
        if self._fresh:
            return 2.0  # within a cache, a copy is no hard limit
        # A CPU reads each line that a copy writes, so it moves three bytes for two. In place it moves two.
        return 1.5 if self._operation.case.inplace and self._runtime.kind == "cpu" else 1.0

    def _stopwatch(self, models: Sequence[Sequence[Layer]]) -> tuple[str, Callable[[], float]]:
        """The timer's name, and a function that runs each layer once and gives microseconds a launch."""
        case, watches = self._operation.case, []
        # Compiling is never timed. All run before any is captured: what a kernel keeps for its latest table
        # alone is then made again in each model's lead-in, and not freed under an earlier model's graph.
        run_all([step for own in models for step in steps_of(own)])
        for own in models:
            layers = [x._replace(weight_bytes=_weight_bytes(case), tokens=case.batch * case.seq) for x in own]
            watches.append(self._runtime.layer_stopwatch(layers[self._lead_in :], layers[: self._lead_in]))
        timed = sum(len(own) - self._lead_in for own in models)
        return watches[0][0], lambda: max(sum(run() for _, run in watches) * 1e6 / timed, _SHORTEST_US)

    def _host_us(self) -> float:
        """The time that the caller is held for, with the device's queue never full."""
        self._sets.bare_launch()()
        seconds = 0.0
        for _ in range(_HOST_CALLS):
            launch, start = self._sets.bare_launch(), perf_counter()
            launch()
            seconds += perf_counter() - start
        self._runtime.finish([])
        return seconds * 1e6 / _HOST_CALLS
