"""The queues and clocks of torch's own devices."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
import torch

from rope_bench._plugin.protocol import Launch

_UNKNOWN_CACHE_BYTES = 64 * 2**20
_RELAXED_CAPTURE = 2


def host_cache_bytes() -> int:
    """The CPU's largest cache."""
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max(
        (int(file.read_text().strip().rstrip("K")) * 1024 for file in files), default=_UNKNOWN_CACHE_BYTES
    )


def _torch_copy(size: int, device: str) -> Sequence[Launch]:
    source = torch.empty(max(1, size // 4), dtype=torch.int32, device=device).random_()
    target = torch.ones_like(source)

    def copy() -> None:
        target.copy_(source)

    def copy_by_kernel() -> None:
        torch.bitwise_not(source, out=target)

    # memcpy falls well short of the device's bandwidth at some sizes, which would flatter every kernel.
    return [copy, copy_by_kernel]


class HostRuntime:
    kind = "cpu"

    def __init__(self) -> None:
        self.cache_bytes = host_cache_bytes()
        self.memory_bytes: int = psutil.virtual_memory().total
        self._flush = torch.empty(0)

    def finish(self) -> None:
        """A launch on the CPU has finished when it returns."""

    def refresh(self) -> None:
        """Kernels read the tensors themselves."""

    def release(self) -> None:
        """Nothing is held."""

    def copies(self, size: int) -> Sequence[Launch]:
        return _torch_copy(size, "cpu")

    def stopwatch(
        self, launches: Sequence[Launch], cold: bool, lead_in: Sequence[Launch]
    ) -> tuple[str, Callable[[], float]]:
        if cold and not self._flush.numel():
            self._flush = torch.zeros(self.cache_bytes // 2, dtype=torch.int32)

        def run() -> float:
            if cold:
                self._flush.add_(1)
            _run_all(lead_in)
            start = time.perf_counter()
            # Results are kept, or each would be written to the memory that the last one left in the cache.
            results = [launch() for launch in launches] if cold else _run_all(launches)
            elapsed = time.perf_counter() - start
            del results
            return elapsed

        return "host-clock", run


def _run_all(launches: Sequence[Launch]) -> list[object]:
    for launch in launches:
        launch()
    return []


class CudaRuntime:
    """Everything runs on one side stream, so that a launch on the default stream is out of order."""

    kind = "gpu"

    def __init__(self, device: str) -> None:
        self._device = device
        torch.cuda.set_device(device)
        self._stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        properties = torch.cuda.get_device_properties(device)
        self.cache_bytes: int = properties.L2_cache_size
        self.memory_bytes: int = properties.total_memory
        self._flush = torch.empty(0)

    def finish(self) -> None:
        torch.cuda.synchronize()

    def refresh(self) -> None:
        """Kernels read the tensors themselves."""

    def release(self) -> None:
        """Nothing is held."""

    def copies(self, size: int) -> Sequence[Launch]:
        return _torch_copy(size, self._device)

    def stopwatch(
        self, launches: Sequence[Launch], cold: bool, lead_in: Sequence[Launch]
    ) -> tuple[str, Callable[[], float]]:
        if cold and not self._flush.numel():
            self._flush = torch.empty(self.cache_bytes, dtype=torch.int32, device=self._device)
        graph = self._captured(launches, cold)
        first = self._captured(lead_in, cold) if graph and lead_in else None
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

        def run() -> float:
            # The GPU is kept busy while the host queues the launches, so that it never waits for them.
            torch.cuda._sleep(200_000 if graph else 20_000_000)
            if cold:
                self._flush.zero_()
            if first:
                first.replay()
            else:
                _run_all(lead_in)
            start.record()
            if graph:
                graph.replay()
            else:
                kept = [launch() for launch in launches] if cold else _run_all(launches)
                del kept
            stop.record()
            stop.synchronize()
            return float(start.elapsed_time(stop)) / 1e3

        return "cuda-graph" if graph else "cuda-events", run

    def _captured(self, launches: Sequence[Launch], cold: bool) -> torch.cuda.CUDAGraph | None:
        """None for a kernel that cannot be captured, such as one that waits for the device."""
        if not self._can_capture(launches[0]):
            return None
        graph, kept = torch.cuda.CUDAGraph(), {}
        with torch.cuda.graph(graph, stream=self._stream):
            for launch in launches:
                # Results are kept, or each would be written to the lines that the last one left in the cache.
                kept[id(launch) if cold else 0] = launch()
        return graph

    def _can_capture(self, launch: Launch) -> bool:
        """Tried through the driver itself: a failed capture of torch's would leave torch in disorder."""
        driver, graph, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_size_t()
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        launch()  # so that the allocator already holds what the launch needs
        torch.cuda.synchronize()
        driver.cuStreamBeginCapture_v2(stream, _RELAXED_CAPTURE)
        try:
            launch()
            raised = False
        except Exception:
            raised = True
        failed = driver.cuStreamEndCapture(stream, ctypes.byref(graph))
        if not failed:
            driver.cuGraphGetNodes(graph, None, ctypes.byref(count))
            driver.cuGraphDestroy(graph)
        # The failure is also the runtime's last error, which the next launch would report as its own.
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=self._device).add_(1)
        # A kernel that launches on another stream leaves the graph empty, which would time as nothing.
        return not (raised or failed) and count.value > 0
