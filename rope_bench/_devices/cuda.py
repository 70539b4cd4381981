"""NVIDIA's GPUs, and AMD's under a ROCm build of torch, which goes by the same name."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import pynvml
import torch

from rope_bench._devices.accelerator import Accelerator
from rope_bench._devices.cpu import found_in
from rope_bench._devices.runtime import Launch
from rope_bench._results.records import Cause

_CAUSES: dict[str, Cause] = {
    "illegal memory": "out-of-bounds",
    "misaligned address": "layout",
    "[CUDA]: invalid argument": "unwritten",
    "CUDA error: invalid": "unwritten",
}
# Power cap, hardware slowdown, and the two thermal limits and the power brake.
_SLOWING_REASONS = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
_SLOWED_CLOCK = 0.9


class Cuda(Accelerator):
    def __init__(self, tensors: torch.device) -> None:
        super().__init__(tensors)
        self.cache_bytes = self._properties.L2_cache_size

    @classmethod
    def why_absent(cls, index: int) -> str:
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} has no CUDA; it needs an NVIDIA GPU and a CUDA build of torch"
        if not torch.cuda.is_available():
            return "torch sees no GPU; it needs an NVIDIA GPU and its driver (check nvidia-smi)"
        count = torch.cuda.device_count()
        return f"there is no cuda:{index}; torch sees {count} GPUs" if index >= count else ""

    def names(self) -> tuple[str, str]:
        version = found_in("/proc/driver/nvidia/version", r"\s(\d+\.\d+[.\d]*)\s") or "unknown"
        driver = f"driver {version}, CUDA {torch.version.cuda}"
        return self._properties.name, f"ROCm {torch.version.hip}" if torch.version.hip else driver

    def cause_of(self, error: BaseException) -> Cause | None:
        """By the driver's own words, which are all that Triton and extensions pass on."""
        return next((cause for words, cause in _CAUSES.items() if words in str(error)), None)

    @cached_property
    def _sensor(self) -> Any:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{self._properties.uuid}")

    def throttled(self) -> bool:
        with contextlib.suppress(pynvml.NVMLError):
            if (
                self._sensor
                and pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._sensor) & _SLOWING_REASONS
            ):
                clock = self._sensor, pynvml.NVML_CLOCK_SM
                full = pynvml.nvmlDeviceGetMaxClockInfo(*clock)
                return bool(pynvml.nvmlDeviceGetClockInfo(*clock) < _SLOWED_CLOCK * full)
        return False

    def _idle(self, cycles: int) -> None:
        torch.cuda._sleep(cycles)

    def _captured(self, launches: Sequence[Launch], keep: bool) -> Callable[[], object] | None:
        if torch.version.hip or not self._can_capture(launches[0]):
            return None
        graph, kept = torch.cuda.CUDAGraph(), {}
        with torch.cuda.graph(graph, stream=self._stream):
            for launch in launches:
                kept[id(launch) if keep else 0] = launch()
        return graph.replay

    def _can_capture(self, launch: Launch) -> bool:
        """Tried through the driver itself: a failed capture of torch's would leave torch in disorder."""
        from cuda.bindings import driver

        stream, nodes = self._stream.cuda_stream, 0
        launch()  # so that the allocator already holds what the launch needs
        self.finish()
        driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            launch()
            raised = False
        except Exception:
            raised = True
        failed, graph = driver.cuStreamEndCapture(stream)
        if not failed:
            nodes = driver.cuGraphGetNodes(graph)[2]
            driver.cuGraphDestroy(graph)
        # The failure is also the runtime's last error, which the next launch would report as its own.
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=self.tensors).add_(1)
        # A kernel that launches on another stream leaves the graph empty, which would time as nothing.
        return not raised and nodes > 0


DEVICE = Cuda
