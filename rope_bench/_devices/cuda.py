"""NVIDIA's GPUs, and AMD's under a ROCm build of torch, which goes by the same name."""

import contextlib
import ctypes
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pynvml
import torch
from torch.cuda import _sleep

from rope_bench._devices.accelerator import Accelerator
from rope_bench._devices.device import Uncaptured, found_in, originals
from rope_bench._devices.runtime import Launch, run_all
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
_CYCLES_PER_SECOND = 2e9
_INSTANCES = 8  # of a graph: around attention, each moves a layer's time by about 0.1 µs
_PRODUCER_SHAPE = (32, 1, 1, 512, 1, 1)  # few enough blocks to leave room for a dependent launch
_TIMERS = (
    "Event",
    "Event.record",
    "Event.elapsed_time",
    "Event.synchronize",
    "synchronize",
    "CUDAGraph.replay",
)


class Cuda(Accelerator):
    timers = Accelerator.timers | originals(*(f"torch.cuda:{name}" for name in _TIMERS))

    def __init__(self, tensors: torch.device) -> None:
        super().__init__(tensors)
        self.cache_bytes = self._properties.L2_cache_size
        self.has_dependent_launch = not torch.version.hip and self._properties.major >= 9
        self._brief: torch.cuda.CUDAGraph | None = None

    @classmethod
    def why_absent(cls, index: int) -> str:
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} has no CUDA; it needs an NVIDIA GPU and a CUDA build of torch"
        if not torch.cuda.is_available():
            return "torch sees no GPU; it needs an NVIDIA GPU and its driver (check nvidia-smi)"
        count = torch.cuda.device_count()
        return f"there is no cuda:{index}; torch sees {count} GPUs" if index >= count else ""

    def current_stream(self) -> int:
        """The public way to it takes longer than a launch."""
        return torch._C._cuda_getCurrentRawStream(self.tensors.index)

    def names(self) -> tuple[str, str]:
        version = found_in("/proc/driver/nvidia/version", r"\s(\d+\.\d+[.\d]*)\s") or "unknown"
        driver = f"driver {version}, CUDA {torch.version.cuda}"
        return self._properties.name, f"ROCm {torch.version.hip}" if torch.version.hip else driver

    def forget_error(self) -> None:
        # The runtime keeps its last error, which the next launch reports as its own.
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=self.tensors).add_(1)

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

    def give_back_memory(self) -> None:
        self._brief = None
        super().give_back_memory()

    def _idle(self, seconds: float) -> None:
        _sleep(int(seconds * _CYCLES_PER_SECOND))

    def deliver(
        self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], seconds: float, release: bool
    ) -> None:
        if not (release and self.has_dependent_launch):
            return super().deliver(targets, sources, seconds, release)
        from cuda.bindings import driver

        regions = [(t.data_ptr(), s.data_ptr(), len(t) // 8) for t, s in zip(targets, sources, strict=True)]
        self._regions = torch.tensor([*regions, (0, 0, 0)], device=self.tensors)
        arguments = (self._regions.data_ptr(), int(seconds * 1e9)), (ctypes.c_uint64, ctypes.c_uint64)
        self.finish()
        producer = _kernel("producer.ptx", "produce")
        _checked(driver.cuLaunchKernel(producer, *_PRODUCER_SHAPE, 0, self._stream.cuda_stream, arguments, 0))
        return None

    def least_launches(self) -> Sequence[Launch]:
        if not self.has_dependent_launch:
            return super().least_launches()
        from cuda.bindings import driver

        early, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.gridDimX = config.gridDimY = config.gridDimZ = 1
        config.blockDimX = config.blockDimY = config.blockDimZ = 1
        config.hStream, config.attrs, config.numAttrs = self._stream.cuda_stream, [early], 1
        kernel, number = _kernel("least.ptx", "least"), torch.zeros(1, dtype=torch.int32, device=self.tensors)

        def launch() -> None:
            _checked(driver.cuLaunchKernelEx(config, kernel, ((number.data_ptr(),), (ctypes.c_uint64,)), 0))

        return [*super().least_launches(), launch]

    def captured(
        self, launches: Sequence[Launch], keep: bool = False, brief: bool = False, varied: bool = False
    ) -> Callable[[], object] | Uncaptured:
        # A new pool for each of a run's thousands of graphs would use up the memory.
        pool = self._brief.pool() if brief and self._brief else torch.cuda.graph_pool_handle()
        varied = varied and not torch.version.hip
        graph, raised = torch.cuda.CUDAGraph(keep_graph=varied), False
        self.finish()
        graph.capture_begin(pool)
        try:
            _kept = run_all(launches, keep)
        except Exception:
            raised = True
        try:
            with warnings.catch_warnings(record=True, action="always") as warned:
                graph.capture_end()
        except RuntimeError as error:
            self._recover(graph, pool)
            return Uncaptured.UNJOINED if "unjoined" in str(error) and not raised else Uncaptured.REFUSED
        self._brief = graph if brief else self._brief
        # A kernel that launches on another stream leaves the graph empty, which would time as nothing.
        if raised or any("empty" in str(w.message) for w in warned):
            return Uncaptured.REFUSED
        return _Instances(graph, self._stream.cuda_stream) if varied else graph.replay

    def _forget_kept_lines(self) -> None:
        if not torch.version.hip:
            from cuda.bindings import driver

            driver.cuCtxResetPersistingL2Cache()  # before Ampere it has nothing to do, and says so

    def _recover(self, failed: torch.cuda.CUDAGraph, pool: Any) -> None:
        """After a failed capture, torch's allocator and generator go on as if it had not ended."""
        # Some builds of torch release the pool when the failed graph is destroyed, and a second release
        # aborts. So that graph is never destroyed, even at exit, and the release below is the only one.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(failed))
        self._brief = None
        torch.accelerator.set_stream(self._stream)
        for step in (torch._C._cuda_endAllocateToPool, torch._C._cuda_releasePool):
            with contextlib.suppress(RuntimeError):
                step(self.tensors.index, pool)
        self.forget_error()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        _sleep(1)
        graph.capture_end()


class _Instances:
    """Of one graph. Each call replays the next."""

    def __init__(self, graph: torch.cuda.CUDAGraph, stream: int) -> None:
        from cuda.bindings import driver

        self._graph, self._stream = graph, stream  # the graph holds the memory that its launches use
        replies = [driver.cuGraphInstantiate(graph.raw_cuda_graph(), 0) for _ in range(_INSTANCES)]
        _checked(replies[0])
        instances = [instance for error, instance in replies if not error]  # one that allocates has only one
        self._turns = itertools.cycle(instances)
        for instance in instances:
            weakref.finalize(self, driver.cuGraphExecDestroy, instance)
            self()  # a first replay takes longer

    def __call__(self) -> None:
        from cuda.bindings import driver

        _checked(driver.cuGraphLaunch(next(self._turns), self._stream))


@cache
def _kernel(file: str, name: str) -> Any:
    from cuda.bindings import driver

    [module] = _checked(driver.cuModuleLoadData(Path(__file__).with_name(file).read_bytes() + b"\0"))
    return _checked(driver.cuModuleGetFunction(module, name.encode()))[0]


def _checked(reply: tuple[Any, ...]) -> tuple[Any, ...]:
    if reply[0]:
        raise RuntimeError(f"the driver answers {reply[0]!r}")
    return reply[1:]


DEVICE = Cuda
