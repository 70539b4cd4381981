"""What every accelerator of torch's can do."""

import gc
from collections.abc import Callable, Sequence

import torch
from torch import Event
from torch.accelerator import synchronize

from rope_bench._devices import EVENT_TIMER, GRAPH_TIMER
from rope_bench._devices.cpu import Device, Uncaptured
from rope_bench._devices.runtime import Launch, Stopwatch, run_all

_HEAD_START_SECONDS = 1e-4


class Accelerator(Device):
    """Everything runs on one side stream, so that a launch on the default stream is out of order."""

    kind = "gpu"
    forbids_pages = False
    piece_elements = 2**23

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

    def neighbour(self) -> Launch | None:
        counter = torch.zeros(1, device=self.tensors)

        def count() -> None:
            counter.add_(1)

        return count

    def stopwatch(self, launches: Sequence[Launch], cold: bool, lead_in: Sequence[Launch]) -> Stopwatch:
        graphs = [self.captured(launches, keep=cold)]
        graphs += [self.captured(lead_in, keep=cold)] if lead_in and callable(graphs[0]) else []
        replays = [graph for graph in graphs if not isinstance(graph, Uncaptured)]
        start, stop = Event(self.tensors, enable_timing=True), Event(self.tensors, enable_timing=True)

        def timed(before: Callable[[], object], work: Callable[[], object]) -> float:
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

        if replays == graphs:
            return GRAPH_TIMER, lambda: timed(replays[1] if lead_in else lambda: None, replays[0])

        def eagerly(some: Sequence[Launch]) -> object:
            """Between two waits for the whole device, no work can hide on another stream."""
            results = run_all(some, cold)
            synchronize()
            return results

        return EVENT_TIMER, lambda: timed(lambda: eagerly(lead_in), lambda: eagerly(launches))

    def _flush(self) -> None:
        if not self._filler.numel():
            self._filler = torch.empty(self.cache_bytes, dtype=torch.int32, device=self.tensors)
        self._filler.zero_()

    def _idle(self, seconds: float) -> None:
        """Keep the stream busy."""
