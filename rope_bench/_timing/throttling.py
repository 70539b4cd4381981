"""Whether an NVIDIA GPU is holding its clocks back."""

import contextlib
from collections.abc import Callable

import pynvml
import torch

# Power cap, hardware slowdown, and the two thermal limits and the power brake.
_SLOWING_REASONS = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
_SLOWED_CLOCK = 0.9


def throttle_sensor(device: str) -> Callable[[], bool]:
    """Always False where the driver does not say."""
    if device != "cpu":
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
            full = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM)

            def throttled() -> bool:
                limited = pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle) & _SLOWING_REASONS
                return bool(
                    limited
                    and pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM) < _SLOWED_CLOCK * full
                )

            throttled()
            return throttled
    return lambda: False
