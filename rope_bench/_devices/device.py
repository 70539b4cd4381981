"""The base class of devices, which is the CPU. Every other kind overrides what differs."""

import platform
import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from pathlib import Path
from pkgutil import resolve_name

import psutil
import torch

from rope_bench._devices.runtime import Launch, Runtime
from rope_bench._results.records import Cause


def originals(*names: str) -> dict[str, object]:
    """As they are now, before any kernel is loaded."""
    return {name: resolve_name(name) for name in names}


class Uncaptured(Enum):
    REFUSED = auto()  # as by a kernel that waits for the device
    UNJOINED = auto()  # the launch left work on another stream


class Device(Runtime):
    """One of torch's devices: it holds a job's tensors, and is the queue of any backend that brings none."""

    forbids_pages, has_dependent_launch = True, False
    has_float64 = True  # if not, the oracle runs on the CPU
    # What a kernel would replace to look fast.
    timers = originals(*(f"time:{name}" for name in ("perf_counter", "perf_counter_ns", "monotonic", "time")))
    piece_elements = 2**18  # how much of a tensor is made or checked at once

    def __init__(self, tensors: torch.device) -> None:
        super().__init__()
        self.tensors = self._tensors = tensors

    @classmethod
    def why_absent(cls, index: int) -> str:
        return f"there is no cpu:{index}" if index else ""

    def names(self) -> tuple[str, str]:
        """Of the device, and of its driver."""
        model = found_in("/proc/cpuinfo", r"model name\s*: (.+)") or platform.processor() or "CPU"
        return model, f"threads: {torch.get_num_threads()}"

    def current_stream(self) -> int | None:
        """Its handle, for a compiled kernel."""
        return None

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def give_back_memory(self) -> None:
        """Free cached memory, for the workers of other backends that share the device."""

    def deliver(
        self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], seconds: float, release: bool
    ) -> None:
        """Copy on the current stream after a delay. With `release`, a dependent launch may start now."""
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    def captured(
        self, launches: Sequence[Launch], keep: bool = False, brief: bool = False, varied: bool = False
    ) -> Callable[[], object] | Uncaptured:
        """The replay of a graph; `keep` is as for `run_all`. A `brief` graph lasts until the next one.

        A `varied` one is replayed from several places in memory in turn, as its place moves its time.
        """
        return Uncaptured.REFUSED

    def replaced_timer(self) -> str:
        """The name of a timer that a kernel has replaced. We use the originals, but the attempt fails it."""
        return next((name for name, timer in self.timers.items() if resolve_name(name) is not timer), "")

    def throttled(self) -> bool:
        return False

    def forget_error(self) -> None:
        """Clear the error of a refused call, so that the next call is not blamed for it."""

    def cause_of(self, error: BaseException) -> Cause | None:
        """What one of the device's own errors says of the kernel."""
        return None


def found_in(file: str, pattern: str) -> str | None:
    match = re.search(pattern, Path(file).read_text()) if Path(file).exists() else None
    return match[1].strip() if match else None
