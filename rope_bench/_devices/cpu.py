"""The device type, with the CPU's answers. Every other kind overrides what differs."""

import platform
import re
from pathlib import Path

import psutil
import torch

from rope_bench._devices.runtime import Runtime
from rope_bench._results.records import Cause


class Device(Runtime):
    """One of torch's devices: it holds a job's tensors, and is the queue of any backend that brings none."""

    forbids_pages = True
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

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def give_back_memory(self) -> None:
        """The workers of other backends share the device."""

    def deliver(self, late: list[torch.Tensor]) -> None:
        """Wait for all work so far. Then the `late` tensors are ready only for work on the current stream."""

    def throttled(self) -> bool:
        return False

    def cause_of(self, error: BaseException) -> Cause | None:
        """What one of the device's own errors says of the kernel."""
        return None


DEVICE = Device


def found_in(file: str, pattern: str) -> str | None:
    match = re.search(pattern, Path(file).read_text()) if Path(file).exists() else None
    return match[1].strip() if match else None
