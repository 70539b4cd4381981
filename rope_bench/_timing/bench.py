"""One case and a copy of the same bytes, set up for sampling. docs/timing.md states the method."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

from rope_bench._cases.case import Case
from rope_bench._checks.session import case_context
from rope_bench._checks.subject import Subject
from rope_bench._devices import GRAPH_TIMER, HOST_TIMER
from rope_bench._devices.blame import KernelRaised, kernel_code
from rope_bench._devices.runtime import Launch
from rope_bench._stages.operation import Operation
from rope_bench._timing.sets import BufferSets, WrongWhileTimed
from rope_bench._timing.summary import Sample, TimingSetup

_FEWEST_CACHES, _LEAD_IN_CACHES = 4, 2
# Where a buffer lies in a GPU's memory moves a kernel's time by a percent or so, so a sample spans many.
_MEMORY_SHARE = 1 / 48
_MOST_LAUNCHES = {"gpu": 256, "cpu": 32}
_WARM_BYTES = 2**20  # what any cache holds
_MOST_TABLE_BYTES = 2**30
_SAMPLE_SECONDS = 0.004  # long enough to bury the cost of starting a graph
_WARM_UP_SECONDS = 0.1
_HOST_BATCHES, _HOST_CALLS = 9, 16
_GROWTH_BITS = 6.0  # how far in-place data may grow or shrink within a sample


class Bench:
    """Raises WrongWhileTimed, whenever a timed launch has not done its work."""

    def __init__(self, subject: Subject, case: Case, cache: str) -> None:
        self._subject, self._runtime, self._cold = subject, subject.runtime, (cold := cache != "warm")
        self._neighbour = self._runtime.neighbour() if cache == "between" else None
        self._operation = operation = Operation(case, subject.device, on_device=True)
        size, on_gpu = operation.needed_bytes(), self._runtime.kind == "gpu"
        count = self._set_count(size)
        fills_cache = math.ceil(_LEAD_IN_CACHES * self._runtime.cache_bytes / max(size, 1))
        # Warm, one launch brings the kernel's own code back after the harness's checks.
        self._lead_in = (
            (fills_cache if on_gpu and 2 * fills_cache <= count else 0) if cold else int(count > 1)
        )
        self._sets = BufferSets(subject, operation, count)
        with self._kernel_code():
            launches = self._sets.prepared()
            timer, self._once = self._stopwatch(launches)
            self._kernel, self._passes = self._repeated(launches, timer, self._once)
            self._sets.replayed = timer == GRAPH_TIMER
            host_us = self._host_us() if timer != HOST_TIMER else math.nan
        copies = []
        for way in zip(*(self._runtime.copies(size // 2) for _ in range(count)), strict=True):
            copies.append(self._repeated(way, *self._stopwatch(way))[0])
        self._copy = min(copies, key=lambda copy: min(copy() for _ in range(3)))
        # A CPU reads each line that a copy writes, so it moves three bytes for two. In place it moves two.
        self.setup = TimingSetup(timer, size, host_us, 1.5 if case.inplace and not on_gpu else 1.0)
        start = perf_counter()
        while perf_counter() - start < _WARM_UP_SECONDS:
            self.sample()

    def sample(self) -> Sample:
        self._sets.refill()
        with self._kernel_code():
            kernel_us = self._kernel()
        if not self._piles_up:
            self._sets.spot_check()
        return Sample(kernel_us, self._copy(), self._subject.device.throttled())

    def conclude(self) -> None:
        """One more sample, with a whole set judged."""
        if replaced := self._subject.device.replaced_timer():
            raise WrongWhileTimed(f"it replaces {replaced}")
        self._sets.refill()
        with self._kernel_code():
            (self._once if self._piles_up else self._kernel)()
        self._sets.check_whole()
        if self._piles_up:
            # The oracle cannot follow so many roundings, but the replay that it has just judged can.
            for _ in range(self._passes - 1):
                self._once()
            due = self._sets.checksums()
            self._sets.refill(same=True)
            self._kernel()
            if self._sets.checksums() != due:
                raise WrongWhileTimed(f"{self._passes} calls in one graph differ from as many single calls")

    @property
    def _piles_up(self) -> bool:
        return self._passes > 1 and self._sets.overwritten

    @contextlib.contextmanager
    def _kernel_code(self) -> Iterator[None]:
        try:
            with case_context(self._operation), kernel_code():
                yield
        except KernelRaised as raised:
            raise WrongWhileTimed(f"it raises {self._sets.fault(raised.error)}", raised=True) from None

    def _set_count(self, size: int) -> int:
        tables = [o for name, o in self._operation.operands.items() if name in ("cos", "sin", "freqs")]
        table_bytes = sum(table.size * table.dtype.itemsize for table in tables if table.needed)
        cache, memory, kind = self._runtime.cache_bytes, self._runtime.memory_bytes, self._runtime.kind
        # A CPU is slow enough to time over a few launches.
        total = max(_FEWEST_CACHES * cache, _MEMORY_SHARE * memory) if kind == "gpu" else cache / 8
        enough = math.ceil(total / max(size, 1)) if self._cold else _WARM_BYTES // max(size, 1)
        return max(1, min(enough, _MOST_LAUNCHES[kind], _MOST_TABLE_BYTES // (table_bytes + 1)))

    def _stopwatch(self, launches: Sequence[Launch]) -> tuple[str, Callable[[], float]]:
        """The timer's name, and a function that uses each set once and gives microseconds a launch."""
        for launch in launches:
            launch()  # compiling is never timed
        lead_in, timed = launches[: self._lead_in], launches[self._lead_in :]
        if not (other := self._neighbour):
            timer, run = self._runtime.stopwatch(timed, self._cold, lead_in)
            return timer, lambda: run() * 1e6 / len(timed)
        apart = [other, *(step for launch in timed for step in (launch, other))]
        timer, run = self._runtime.stopwatch(apart, self._cold, lead_in)
        others = self._runtime.stopwatch([other] * (len(timed) + 1), self._cold, ())[1]
        return timer, lambda: (run() - others()) * 1e6 / len(timed)

    def _repeated(
        self, launches: Sequence[Launch], timer: str, once: Callable[[], float]
    ) -> tuple[Callable[[], float], int]:
        """The same with several passes over the sets, where a warm graph would be too short to time."""
        # Cold, a set is used once a sample. However much lay between two uses, a kernel that streams its
        # data past the cache would find its tables still there.
        if self._cold or timer != GRAPH_TIMER:
            return once, 1
        operation, count = self._operation, len(launches)
        # Rotating in place again and again multiplies by the magnitude, and by the tables' rounding.
        growth = (abs(math.log2(operation.rotation.magnitude)) + 2.0**-8) * self._sets.overwritten
        wanted = math.ceil(_SAMPLE_SECONDS * 1e6 / (min(once(), once()) * count))
        passes = int(max(1, min(wanted, _MOST_LAUNCHES["gpu"] // count, _GROWTH_BITS / (growth or 1e-6))))
        run = self._runtime.stopwatch([*launches] * passes, False, ())[1]
        return lambda: run() * 1e6 / (passes * count), passes

    def _host_us(self) -> float:
        """The time that the caller is held for, with the device's queue never full."""
        launch, batches = self._sets.bare_launch(), []
        for _ in range(_HOST_BATCHES):
            start = perf_counter()
            for _ in range(_HOST_CALLS):
                launch()
            batches.append((perf_counter() - start) / _HOST_CALLS)
            self._runtime.finish([])
        return statistics.median(batches) * 1e6
