"""When a timing has enough samples, and the figures that it then gives."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from rope_bench._devices import GRAPH_TIMER

FEWEST_SAMPLES = 12
_MOST_SAMPLES = 200
_TIGHT = 0.002
_NOISY = 0.02
_ABOVE_CEILING = 1.10
_EARLY_START_US = 1.0  # what a launch in a graph may gain on the copy by overlapping the one before


@dataclass(frozen=True)
class TimingSetup:
    timer: str
    bytes: int
    host_us: float
    ceiling: float  # the highest ratio to the copy that the hardware allows


@dataclass(frozen=True)
class Sample:
    """Microseconds a call."""

    kernel_us: float
    copy_us: float
    throttled: bool


@cache
def _interval_rank(count: int) -> int:
    from scipy.stats import binom

    return max(0, int(binom.ppf(0.025, count, 0.5)) - 1)


def median_interval(samples: Sequence[float]) -> tuple[float, float, float]:
    """The median between the ends of its 95% confidence interval, which assumes no distribution."""
    ordered, rank = sorted(samples), _interval_rank(len(samples))
    return ordered[rank], statistics.median(ordered), ordered[-1 - rank]


def _half_width(samples: Sequence[float]) -> float:
    low, median, high = median_interval(samples)
    return (high - low) / 2 / median


def is_settled(samples: Sequence[Sample]) -> bool:
    if not FEWEST_SAMPLES <= len(samples) < _MOST_SAMPLES:
        return len(samples) >= _MOST_SAMPLES
    return (
        max(_half_width([s.kernel_us for s in samples]), _half_width([s.copy_us for s in samples])) <= _TIGHT
    )


def timing_columns(setup: TimingSetup, samples: Sequence[Sample]) -> dict[str, Any]:
    kernel, copy = [round(s.kernel_us, 4) for s in samples], [round(s.copy_us, 4) for s in samples]
    (low, median, high), ceiling = median_interval(kernel), statistics.median(copy)
    early = _EARLY_START_US * (setup.timer == GRAPH_TIMER)
    return {
        "bytes": setup.bytes,
        "time_us": median,
        "time_low_us": low,
        "time_high_us": high,
        "gbps": setup.bytes / median / 1e3,
        "copy_us": ceiling,
        "copy_ratio": ceiling / median,
        "host_us": median if math.isnan(setup.host_us) else setup.host_us,
        "timer": setup.timer,
        "noisy": _half_width(kernel) > _NOISY,
        "throttled": sum(s.throttled for s in samples) > len(samples) / 10,
        "above_ceiling": ceiling / (median + early) > _ABOVE_CEILING * setup.ceiling,
        "samples_us": kernel,
        "copy_samples_us": copy,
    }
