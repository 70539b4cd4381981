"""One case and a copy of the same bytes, set up for sampling. docs/timing.md states the method."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

from rope_bench._bindings.job import Job
from rope_bench._cases.case import Case
from rope_bench._checks.subject import Subject
from rope_bench._devices import HOST_TIMER
from rope_bench._devices.blame import EXHAUSTED, kernel_code
from rope_bench._devices.runtime import Launch
from rope_bench._operands.memory import Guarding
from rope_bench._stages.operation import Operation
from rope_bench._timing.summary import Sample, TimingSetup

_FEWEST_CACHES, _LEAD_IN_CACHES = 4, 2
# Where a buffer lies in a GPU's memory moves a kernel's time by a percent or so, so a sample spans many.
_MEMORY_SHARE = 1 / 48
_MOST_LAUNCHES = {"gpu": 256, "cpu": 32}
_MOST_TABLE_BYTES = 2**30
_SAMPLE_SECONDS = 0.004  # long enough to bury the timer's own cost
_WARM_UP_SECONDS = 0.1
_HOST_BATCHES, _HOST_CALLS = 9, 16
_SET_UP_LAUNCHES = 8  # at most, to compile and to capture
_GROWTH_BITS = 6.0  # how far in-place data may grow or shrink before it is restored


class Bench:
    def __init__(self, subject: Subject, case: Case, cold: bool) -> None:
        self._runtime, self._cold = subject.runtime, cold
        self._operation = operation = Operation(case, subject.device)
        self._throttled = subject.device.throttled
        size = operation.needed_bytes()
        count = self._set_count(size)
        first = Job(operation, Guarding())
        self._pristine = {name: x.clone() for name, x in first._inputs.items()}
        self._jobs = [
            first,
            *(
                Job(operation, Guarding(), lambda p: self._pristine[p.tensor][p.index])
                for _ in range(count - 1)
            ),
        ]
        with kernel_code(*EXHAUSTED):
            launches = [subject.backend.prepare(job) for job in self._jobs]
        self._launches_left = self._launches_between_restores()
        fills_cache = math.ceil(_LEAD_IN_CACHES * self._runtime.cache_bytes / max(size, 1))
        self._lead_in = fills_cache if self._runtime.kind == "gpu" and 2 * fills_cache <= count else 0
        with kernel_code(*EXHAUSTED):
            timer, self._kernel, self._passes = self._sampler(launches, self._launches_left)
            host_us = self._host_us(launches) if timer != HOST_TIMER else math.nan
        ways = zip(*(self._runtime.copies(size // 2) for _ in range(count)), strict=True)
        copies = [self._sampler(way)[1] for way in ways]
        self._copy = min(copies, key=lambda copy: min(copy() for _ in range(3)))
        # A CPU reads each line that a copy writes, so it moves three bytes for two. In place it moves two.
        self.setup = TimingSetup(
            timer, size, host_us, 1.5 if case.inplace and self._runtime.kind == "cpu" else 1.0
        )
        self._launches_left -= _HOST_BATCHES * (_HOST_CALLS + self._passes) + _SET_UP_LAUNCHES
        start = time.perf_counter()
        while time.perf_counter() - start < _WARM_UP_SECONDS:
            self.sample()

    def sample(self) -> Sample:
        if self._launches_left < self._passes:
            self._restore()
        self._launches_left -= self._passes
        with kernel_code():
            kernel_us = self._kernel()
        return Sample(kernel_us, self._copy(), self._throttled())

    def _set_count(self, size: int) -> int:
        if not self._cold:
            return 1
        table_bytes = (
            0 if self._operation.case.source == "angles" else 2 * self._operation.rotation.tables[0].nbytes
        )
        cache, memory = self._runtime.cache_bytes, self._runtime.memory_bytes
        # A CPU is slow enough to time over a few launches.
        total = (
            max(_FEWEST_CACHES * cache, _MEMORY_SHARE * memory) if self._runtime.kind == "gpu" else cache / 8
        )
        enough = math.ceil(total / max(size, 1))
        return max(1, min(enough, _MOST_LAUNCHES[self._runtime.kind], _MOST_TABLE_BYTES // (table_bytes + 1)))

    def _sampler(
        self, launches: Sequence[Launch], most_passes: float = math.inf
    ) -> tuple[str, Callable[[], float], int]:
        """The timer's name, a function that gives microseconds a launch, and its passes over the sets."""
        for launch in launches:
            launch()  # compiling is never timed
        lead_in, timed, passes = launches[: self._lead_in], launches[self._lead_in :], 1
        timer, run = self._runtime.stopwatch(timed, self._cold, lead_in)
        # Cold, a set is used once a sample. However much lay between two uses, a kernel that streams its
        # data past the cache would find its tables still there.
        if not self._cold:
            wanted = math.ceil(_SAMPLE_SECONDS / min(run(), run()))
            passes = int(max(1, min(wanted, _MOST_LAUNCHES["gpu"], most_passes)))
            timer, run = self._runtime.stopwatch([*timed] * passes, False, ())
        return timer, lambda: run() * 1e6 / (passes * len(timed)), passes

    def _host_us(self, launches: Sequence[Launch]) -> float:
        """The time that the caller is held for, with the device's queue never full."""
        launch, batches = launches[0], []
        for _ in range(_HOST_BATCHES):
            start = time.perf_counter()
            for _ in range(_HOST_CALLS):
                launch()
            batches.append((time.perf_counter() - start) / _HOST_CALLS)
            self._kernel()  # waits for the device
        return statistics.median(batches) * 1e6

    def _launches_between_restores(self) -> float:
        """Rotating in place again and again multiplies by the magnitude, and by the tables' rounding."""
        operation = self._operation
        if not operation.case.inplace:
            return math.inf
        rounding = 0.0 if operation.case.source == "angles" else 2.0**-8
        return _GROWTH_BITS / max(abs(math.log2(operation.rotation.magnitude)) + rounding, 1e-6)

    def _restore(self) -> None:
        self._launches_left = self._launches_between_restores()
        if self._operation.case.inplace:
            for job in self._jobs:
                for name, tensor in job._inputs.items():
                    tensor.copy_(self._pristine[name])
            self._runtime.refresh()
