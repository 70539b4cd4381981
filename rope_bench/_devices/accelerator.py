"""What every accelerator of torch's can do."""

import gc
from collections.abc import Callable, Sequence

import torch
from torch import Event
from torch.accelerator import synchronize

from rope_bench._devices import EVENT_TIMER, GRAPH_TIMER
from rope_bench._devices.cpu import Device
from rope_bench._devices.runtime import Launch, Stopwatch, run_all

_BUSY_CYCLES = 60_000_000  # about 30 ms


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
        self._module.empty_cache()
        return int(self._module.mem_get_info(self.tensors)[0])

    def give_back_memory(self) -> None:
        gc.collect()
        self._module.empty_cache()

    def deliver(self, late: list[torch.Tensor]) -> None:
        saved = [tensor.clone() for tensor in late]
        for tensor in late:
            tensor.fill_(torch.nan)
        synchronize()
        if late:
            self._idle(_BUSY_CYCLES)
        for tensor, values in zip(late, saved, strict=True):
            tensor.copy_(values)

    def stopwatch(self, launches: Sequence[Launch], cold: bool, lead_in: Sequence[Launch]) -> Stopwatch:
        replay = self._captured(launches, cold)
        first = self._captured(lead_in, cold) if replay and lead_in else None
        start, stop = Event(self.tensors, enable_timing=True), Event(self.tensors, enable_timing=True)

        def run() -> float:
            # The device is kept busy while the host queues the launches, so that it never waits for them.
            self._idle(200_000 if replay else 20_000_000)
            if cold:
                self._flush()
            first() if first else run_all(lead_in)
            start.record(self._stream)
            _kept = replay() if replay else run_all(launches, cold)
            stop.record(self._stream)
            stop.synchronize()
            return float(start.elapsed_time(stop)) / 1e3

        return GRAPH_TIMER if replay else EVENT_TIMER, run

    def _flush(self) -> None:
        if not self._filler.numel():
            self._filler = torch.empty(self.cache_bytes, dtype=torch.int32, device=self.tensors)
        self._filler.zero_()

    def _idle(self, cycles: int) -> None:
        """Keep the stream busy."""

    def _captured(self, launches: Sequence[Launch], keep: bool) -> Callable[[], object] | None:
        """The replay of a graph of the launches; None if they cannot be captured."""
        return None
