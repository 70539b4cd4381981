"""Whether two runs' timings differ by more than their noise. docs/compare.md explains the method.

Every change is the natural logarithm of new ÷ old.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Samples: TypeAlias = NDArray[np.float64]
Outcome: TypeAlias = Literal["slower", "faster", "same", "too noisy"]

FALSE_ALARM_RATE = 0.01  # for a whole comparison, shared among its rows
_FEWEST_SAMPLES = 5
_MOST_BLOCKS = 10
# What a process's timings may shift by from one run to the next, which no sample within a run can show.
_DRIFT_PER_SCATTER = 2.0
_HOST_CLOCK_DRIFT = math.log(1.15)
_MOST_DRIFT = math.log(1.35)


class Timing(NamedTuple):
    kernel: Samples
    copy: Samples
    timer: str
    throttled: bool


class Change(NamedTuple):
    """The range in which new ÷ old lies."""

    outcome: Outcome
    low: float
    high: float
    remark: str = ""


class _Estimate(NamedTuple):
    change: float
    margin: float


def judge_timings(pairs: Sequence[tuple[Timing, Timing]], threshold: float, family: int) -> list[Change]:
    """`pairs` are the old and new timings of one backend; `family` counts those of all backends."""
    usable = [pair for pair in pairs if not _obstacle(*pair)]
    drift = _drift(usable) if usable else 0.0
    return [_judge(old, new, math.log1p(threshold), drift, FALSE_ALARM_RATE / family) for old, new in pairs]


def _obstacle(old: Timing, new: Timing) -> str:
    if old.timer != new.timer:
        return f"timed by {old.timer}, then by {new.timer}"
    if not (_enough(old.kernel) and _enough(new.kernel)):
        return "too few samples"
    return ""


def _enough(samples: Samples) -> bool:
    return len(samples) >= _FEWEST_SAMPLES and bool(np.all(np.isfinite(samples) & (samples > 0)))


def _copy_change(old: Timing, new: Timing) -> float:
    if not (_enough(old.copy) and _enough(new.copy)):
        return 0.0
    return math.log(np.median(new.copy) / np.median(old.copy))


def _drift(pairs: Sequence[tuple[Timing, Timing]]) -> float:
    """A machine that is unsteady within a run, or whose copies moved between runs, earns more doubt."""
    scatter = np.median([max(_scatter(old.kernel), _scatter(new.kernel)) for old, new in pairs])
    copies = np.median([abs(_copy_change(old, new)) for old, new in pairs])
    floor = _HOST_CLOCK_DRIFT if pairs[0][0].timer == "host-clock" else 0.0
    return min(floor + max(_DRIFT_PER_SCATTER * float(scatter), float(copies)), _MOST_DRIFT)


def _scatter(samples: Samples) -> float:
    """The standard deviation that the quartiles imply."""
    low, high = np.quantile(np.log(samples), (0.25, 0.75))
    return float(high - low) / 1.349


def _judge(old: Timing, new: Timing, limit: float, drift: float, alpha: float) -> Change:
    if obstacle := _obstacle(old, new):
        return Change("too noisy", math.nan, math.nan, obstacle)
    change, margin = _estimate(old.kernel, new.kernel, alpha)
    # What slowed the copy may have slowed the kernel too, or not: the range holds both readings.
    readings = (change, change - _copy_change(old, new))
    doubt = math.hypot(margin, drift)
    low, high = min(readings) - doubt, max(readings) + doubt
    outcome: Outcome = "too noisy"
    remark = ""
    if low > limit or high < -limit:
        slow, fast = (new, old) if low > limit else (old, new)
        if slow.throttled and not fast.throttled:
            remark = "the slower run was throttled"
        else:
            outcome = "slower" if low > limit else "faster"
    elif abs(change) <= limit and high - low <= 2 * limit:
        outcome = "same"
    return Change(outcome, math.exp(low), math.exp(high), remark)


def _estimate(old: Samples, new: Samples, alpha: float) -> _Estimate:
    """The change in the median, and Welch's interval for it."""
    blocks = [_block_medians(old), _block_medians(new)]
    variances = [float(block.var(ddof=1)) / len(block) for block in blocks]
    change = math.log(np.median(new) / np.median(old))
    if sum(variances) < 1e-24:
        return _Estimate(change, 0.0)
    freedom = sum(variances) ** 2 / sum(v**2 / (len(b) - 1) for v, b in zip(variances, blocks, strict=True))
    return _Estimate(change, float(stats.t.isf(alpha, freedom)) * math.sqrt(sum(variances)))


def _block_medians(samples: Samples) -> Samples:
    """Neighbouring samples share their luck, so consecutive blocks of them count as one observation each."""
    count = min(len(samples), _MOST_BLOCKS)
    size = len(samples) // count
    medians: Samples = np.median(np.log(samples[-count * size :]).reshape(count, size), axis=1)
    return medians
