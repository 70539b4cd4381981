"""When a timing has enough samples, and the figures that it then gives."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from rope_bench._devices import GRAPH_TIMER, HOST_TIMER

FEWEST_SAMPLES = 12
_MOST_SAMPLES = 200
_TIGHT = 0.002
_NOISY = 0.02
_ABOVE_CEILING = 1.10
# What a kernel may rightly gain on the copy at any size: by starting early, or by bypassing torch's dispatch.
_HEAD_START_US = {GRAPH_TIMER: 1.0, HOST_TIMER: 2.0}
# The time in a graph is a difference of two larger ones, so its error does not shrink with it.
_TIGHT_US, _NOISY_US = 0.02, 0.15


@dataclass(frozen=True)
class TimingSetup:
    timer: str
    bytes: int
    ceiling: float  # the highest ratio to the copy that the hardware allows


@dataclass(frozen=True)
class Sample:
    """Microseconds a call."""

    kernel_us: float
    copy_us: float | None  # None where a copy is no measure of the job
    host_us: float
    throttled: bool
    floor_us: float | None = None


@cache
def _interval_rank(count: int) -> int:
    """The highest rank, from 0, whose sample lies above the true median with a chance under 2.5%."""
    ways = itertools.accumulate(math.comb(count, below) for below in range(count + 1))
    return max(0, sum(total / 2**count < 0.025 for total in ways) - 1)


def median_interval(samples: Sequence[float]) -> tuple[float, float, float]:
    """The median between the ends of its 95% confidence interval, which assumes no distribution."""
    ordered, rank = sorted(samples), _interval_rank(len(samples))
    return ordered[rank], statistics.median(ordered), ordered[-1 - rank]


def _is_within(samples: Sequence[float], share: float, us: float) -> bool:
    low, median, high = median_interval(samples)
    return (high - low) / 2 <= max(share * median, us)


def is_settled(samples: Sequence[Sample]) -> bool:
    if not FEWEST_SAMPLES <= len(samples) < _MOST_SAMPLES:
        return len(samples) >= _MOST_SAMPLES
    series = [s.kernel_us for s in samples], [s.copy_us for s in samples if s.copy_us is not None]
    return all(_is_within(times, _TIGHT, _TIGHT_US) for times in series if times)


def timing_columns(setup: TimingSetup, samples: Sequence[Sample]) -> dict[str, Any]:
    kernel = [round(s.kernel_us, 4) for s in samples]
    copy = [round(s.copy_us, 4) for s in samples if s.copy_us is not None]
    (low, median, high), ceiling = median_interval(kernel), statistics.median(copy) if copy else None
    floors = [round(s.floor_us, 4) for s in samples if s.floor_us is not None]
    return {
        "bytes": setup.bytes,
        "time_us": median,
        "time_low_us": low,
        "time_high_us": high,
        "gbps": setup.bytes / median / 1e3,
        "copy_us": ceiling,
        "copy_ratio": None if ceiling is None else ceiling / median,
        "floor_us": statistics.median(floors) if floors else None,
        "host_us": statistics.median(round(s.host_us, 4) for s in samples),
        "timer": setup.timer,
        "noisy": not _is_within(kernel, _NOISY, _NOISY_US),
        "throttled": sum(s.throttled for s in samples) > len(samples) / 10,
        "above_ceiling": (ceiling or 0) / (median + _HEAD_START_US.get(setup.timer, 0))
        > _ABOVE_CEILING * setup.ceiling,
        "samples_us": kernel,
        "copy_samples_us": copy,
    }
