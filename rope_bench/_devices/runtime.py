"""A queue that kernels are launched on, and its clock."""

from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import NamedTuple, TypeAlias

import psutil
import torch

from rope_bench._devices import HOST_TIMER

# Returns the rotated (q, k), or None if it filled `job.q_out` and `job.k_out`.
Launch: TypeAlias = Callable[[], Sequence[torch.Tensor] | None]
Stopwatch: TypeAlias = tuple[str, Callable[[], float]]

_UNKNOWN_CACHE_BYTES = 64 * 2**20


class Layer(NamedTuple):
    """One launch on buffers of its own, as in one layer of a model."""

    launch: Launch
    produce: Launch | None = None  # leaves its inputs in the cache, as the kernel that makes them would
    weight_bytes: int = 0  # what the layer's other kernels read
    tokens: int = 0  # that they multiply those weights with


class Runtime:
    """The host's queue, where launches are synchronous. A device with its own buffers subclasses it."""

    kind = "cpu"  # or "gpu"
    _tensors = torch.device("cpu")
    _filler = torch.empty(0)

    def __init__(self) -> None:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        sizes = (int(file.read_text().strip().rstrip("K")) * 1024 for file in files)
        self.cache_bytes: int = max(sizes, default=_UNKNOWN_CACHE_BYTES)
        self.memory_bytes: int = psutil.virtual_memory().total

    def finish(self, tensors: Sequence[torch.Tensor] | None = None) -> None:
        """Wait for every launch, and leave its results in the jobs' tensors, or at least in these."""

    def refresh(self, tensors: Sequence[torch.Tensor] | None = None) -> None:
        """Take in what the harness has written to the jobs' tensors, or at least to these."""

    def release(self) -> None:
        """Drop whatever was held for the jobs prepared so far."""

    def copies(self, size: int) -> Sequence[Launch]:
        """The device's ways to copy `size` bytes from one new buffer to another."""
        source = torch.empty(max(1, size // 4), dtype=torch.int32, device=self._tensors).random_()
        target = torch.ones_like(source)

        def copy() -> None:
            target.copy_(source)

        def copy_by_kernel() -> None:
            torch.bitwise_not(source, out=target)

        # memcpy falls well short of the device's bandwidth at some sizes, which would flatter every kernel.
        return [copy, copy_by_kernel]

    def copies_in_place(self, size: int) -> Sequence[Launch]:
        """Its ways, if it has any, to read `size` bytes of a new buffer and write them back."""
        if self._tensors.type == "cpu" and self.kind != "cpu":
            return []
        words = torch.empty(max(1, size // 4), dtype=torch.int32, device=self._tensors).random_()

        def invert() -> None:
            words.bitwise_not_()

        return [invert]

    def least_launches(self) -> Sequence[Launch]:
        """Its ways to do next to nothing. The fastest takes the least time that any launch can."""
        return self.copies(4)[-1:]

    def layer_stopwatch(self, layers: Sequence[Layer], lead_in: Sequence[Layer]) -> Stopwatch:
        """As `stopwatch` with a cold start. The seconds are those of the launches, without `produce`."""
        if any(layer.produce for layer in layers):
            return self._one_by_one(layers, lead_in)
        return self.stopwatch([layer.launch for layer in layers], True, steps_of(lead_in))

    def _one_by_one(self, layers: Sequence[Layer], lead_in: Sequence[Layer]) -> Stopwatch:
        def wait() -> None:
            self.finish([])

        first, *rest = layers
        watches = [self.stopwatch([first.launch], True, [*steps_of([*lead_in, first])[:-1], wait])]
        watches += [self.stopwatch([layer.launch], False, [*steps_of([layer])[:-1], wait]) for layer in rest]
        return watches[0][0], lambda: sum(run() for _, run in watches)

    def stopwatch(self, launches: Sequence[Launch], cold: bool, lead_in: Sequence[Launch]) -> Stopwatch:
        """The timer's name, and a function that runs the launches and returns the seconds taken.

        Before its clock starts, that function flushes the cache if `cold`, and then runs `lead_in`.
        """

        def run() -> float:
            if cold:
                self._flush()
            run_all(lead_in)
            start = perf_counter()
            _kept = run_all(launches, cold)
            return perf_counter() - start

        return HOST_TIMER, run

    def _flush(self) -> None:
        if not self._filler.numel():
            self._filler = torch.zeros(self.cache_bytes // 2, dtype=torch.int32)
        self._filler.add_(1)


def steps_of(layers: Sequence[Layer]) -> list[Launch]:
    return [step for layer in layers for step in (layer.produce, layer.launch) if step]


def run_all(launches: Sequence[Launch], keep: bool = False) -> object:
    """With `keep` the results are held, so that no launch reuses memory that is still in the cache."""
    if keep:
        return [launch() for launch in launches]
    for launch in launches:
        launch()
    return None
