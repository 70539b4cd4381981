"""What every accelerator of torch's can do."""

import gc
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Event
from torch.accelerator import synchronize

from rope_bench._devices import EVENT_TIMER, GRAPH_TIMER
from rope_bench._devices.device import Device, Uncaptured, originals
from rope_bench._devices.neighbours import Neighbours
from rope_bench._devices.runtime import Launch, Layer, Stopwatch, run_all

_HEAD_START_SECONDS = 1e-4


class Accelerator(Device):
    """Everything runs on one side stream, so that a launch on the default stream is out of order."""

    kind = "gpu"
    forbids_pages = False
    piece_elements = 2**23
    timers = Device.timers | originals("torch:Event", "torch.accelerator:synchronize")

    def __init__(self, tensors: torch.device) -> None:
        super().__init__(tensors)
        self._module = torch.get_device_module(tensors)
        self._properties = self._module.get_device_properties(tensors)
        self.memory_bytes = self._properties.total_memory
        self._stream = self._module.Stream(tensors)
        torch.accelerator.set_device_index(tensors.index)
        torch.accelerator.set_stream(self._stream)

    def finish(self, tensors: Sequence[torch.Tensor] | None = None) -> None:
        synchronize()

    def free_bytes(self) -> int:
        self.give_back_memory()
        return int(self._module.mem_get_info(self.tensors)[0])

    def give_back_memory(self) -> None:
        gc.collect()
        self._module.empty_cache()

    def deliver(
        self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], seconds: float, release: bool
    ) -> None:
        synchronize()
        self._idle(seconds)
        super().deliver(targets, sources, seconds, release)

    def layer_stopwatch(self, layers: Sequence[Layer], lead_in: Sequence[Layer]) -> Stopwatch:
        """A graph of the layers, less the same graph without the launches."""
        whole = self._graph_clock(layers, lead_in, launches=True)
        if not (rest := whole and self._graph_clock(layers, lead_in, launches=False)):
            return self._one_by_one(layers, lead_in)
        # The launches run last, so that no later work can finish theirs before it is judged.
        return GRAPH_TIMER, lambda: -rest() + whole()

    def _graph_clock(
        self, layers: Sequence[Layer], lead_in: Sequence[Layer], launches: bool
    ) -> Callable[[], float] | None:
        parts = [self._neighbours.around(part, launches) for part in (lead_in, layers)]
        if isinstance(before := self.captured(parts[0], keep=True), Uncaptured):
            return None
        fresh = any(layer.produce for layer in layers)
        if isinstance(work := self.captured(parts[1], keep=True, varied=fresh), Uncaptured):
            return None

        def seconds(_kept: object = parts) -> float:
            """A graph holds no tensor, so its steps are kept for as long as it can run."""
            if not fresh:
                self._forget_kept_lines()
            return self._seconds(before, work, cold=True)

        return seconds

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(self.tensors, self.cache_bytes, lambda: self._idle(0))

    def stopwatch(self, launches: Sequence[Launch], cold: bool, lead_in: Sequence[Launch]) -> Stopwatch:
        def eagerly(some: Sequence[Launch]) -> object:
            """Between two waits for the whole device, no work can hide on another stream."""
            results = run_all(some, cold)
            synchronize()
            return results

        return EVENT_TIMER, lambda: self._seconds(lambda: eagerly(lead_in), lambda: eagerly(launches), cold)

    def _seconds(self, before: Callable[[], object], work: Callable[[], object], cold: bool) -> float:
        start, stop = Event(self.tensors, enable_timing=True), Event(self.tensors, enable_timing=True)
        # The device is kept busy while the host queues a graph, so that it never waits for it.
        self._idle(_HEAD_START_SECONDS)
        if cold:
            self._flush()
        before()
        start.record(self._stream)
        _kept = work()
        stop.record(self._stream)
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3

    def _flush(self) -> None:
        if not self._filler.numel():
            self._filler = torch.empty(self.cache_bytes, dtype=torch.int32, device=self.tensors)
        self._filler.zero_()

    def _forget_kept_lines(self) -> None:
        """No flush removes what a kernel has told the cache to keep."""

    def _idle(self, seconds: float) -> None:
        """Keep the stream busy."""
