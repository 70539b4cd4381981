"""Whether two runs' timings differ by more than their noise. benchmarks/README.md has the method.

The arithmetic is on the logarithms of times, so a difference is a ratio.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median, quantiles
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rope_bench._devices import EVENT_TIMER, GRAPH_TIMER, HOST_TIMER

Samples: TypeAlias = NDArray[np.float64]
Outcome: TypeAlias = Literal["slower", "faster", "same", "too noisy"]

_FALSE_ALARM_RATE = 0.01  # for a whole comparison, shared among its rows
_FEWEST_SAMPLES = 5
_MOST_BLOCKS = 10
_NORMAL_QUARTILE_RANGE = 1.349
# What timings may shift by from one process to the next, which no sample within a run can show.
_GRAPH_DRIFT_US, _EVENT_DRIFT_US = 0.15, 0.4
_CPU_DRIFT = (math.log(1.15), math.log(1.35))  # on a quiet machine, and at most
# On shared cores one workload can take five times as long in the next process, but most do not.
# A change needs one of these quorums: (more than this share of the workloads, at least so many, by a factor).
_CPU_QUORUMS = ((1 / 2, 1, 1.3), (1 / 3, 3, 1.8), (0, 1, 8.0))
# A copy that takes this much longer was waiting for a core, and a kernel of many steps waits far more.
_STALLED_COPY = math.log(5)
_GPU_LIKE_UNREST = 0.02


class Timing(NamedTuple):
    kernel: Samples
    copy: Samples
    timer: str
    throttled: bool


class Change(NamedTuple):
    """The range in which new ÷ old lies."""

    outcome: Outcome
    low: float = math.nan
    high: float = math.nan
    remark: str = ""


class _Evidence(NamedTuple):
    change: float
    margin: float  # from the samples alone
    copy_change: float
    best_readings: tuple[float, float]  # as `readings`, from the fastest samples: those least disturbed
    scatter: float
    time_us: float
    drift_us: float  # on a GPU
    throttling: int  # 1 if only the new run was throttled, -1 if only the old one

    @property
    def readings(self) -> tuple[float, float]:
        """What slowed the copy may have slowed the kernel too, or not."""
        return self.change, self.change - self.copy_change


def judge_timings(pairs: Sequence[tuple[Timing, Timing]], threshold: float, family: int) -> list[Change]:
    """`pairs` are the old and new timings of one backend; `family` counts those of all backends."""
    weighed = [_weigh(old, new, _FALSE_ALARM_RATE / family) for old, new in pairs]
    usable = [evidence for evidence in weighed if isinstance(evidence, _Evidence)]
    limit = math.log1p(threshold)
    if usable and _is_cpu(pairs[0][1].timer, _unrest(usable)):
        changes = _judge_on_cpu(usable, limit)
    else:
        changes = (_judge(each, limit, each.scatter + each.drift_us / each.time_us) for each in usable)
    return [next(changes) if isinstance(each, _Evidence) else each for each in weighed]


def _weigh(old: Timing, new: Timing, alpha: float) -> _Evidence | Change:
    if old.timer != new.timer:
        return Change("too noisy", remark=f"timed by {old.timer}, then by {new.timer}")
    before, after, copy_before, copy_after = map(_logs, (old.kernel, new.kernel, old.copy, new.copy))
    if not (before and after):
        return Change("too noisy", remark="too few samples")
    has_copies = bool(copy_before and copy_after)
    best = min(after) - min(before)
    return _Evidence(
        change=median(after) - median(before),
        margin=_welch_margin(_block_medians(before), _block_medians(after), alpha),
        copy_change=median(copy_after) - median(copy_before) if has_copies else 0.0,
        best_readings=(best, best - (min(copy_after) - min(copy_before) if has_copies else 0.0)),
        scatter=max(_scatter(before), _scatter(after)),
        time_us=math.exp(median(before)),
        drift_us=_GRAPH_DRIFT_US if new.timer == GRAPH_TIMER else _EVENT_DRIFT_US,
        throttling=new.throttled - old.throttled,
    )


def _logs(samples: Samples) -> list[float]:
    """Empty where the samples are too few, or are not times."""
    times = samples.tolist()
    usable = len(times) >= _FEWEST_SAMPLES and all(0 < time < math.inf for time in times)
    return [math.log(time) for time in times] if usable else []


def _scatter(logs: list[float]) -> float:
    """A standard deviation that outliers do not move."""
    low, _, high = quantiles(logs, method="inclusive")
    return (high - low) / _NORMAL_QUARTILE_RANGE


def _block_medians(logs: list[float]) -> list[float]:
    """Neighbouring samples are correlated, so each block of them counts as one observation."""
    count = min(len(logs), _MOST_BLOCKS)
    return [median(logs[len(logs) * i // count : len(logs) * (i + 1) // count]) for i in range(count)]


def _welch_margin(a: list[float], b: list[float], alpha: float) -> float:
    first, second = (float(np.var(values, ddof=1)) / len(values) for values in (a, b))
    if first + second < 1e-24:
        return 0.0
    freedom = (first + second) ** 2 / (first**2 / (len(a) - 1) + second**2 / (len(b) - 1))
    return _critical_t(freedom, alpha) * math.sqrt(first + second)


def _critical_t(freedom: float, alpha: float) -> float:
    """What Student's t exceeds with that chance."""
    # With t = √freedom ÷ tan(angle), the angle's density is in proportion to sin(angle) ** (freedom - 1).
    angles = np.geomspace(1e-4, math.pi / 2, 8000)
    areas = np.cumsum(np.sin((angles[:-1] + angles[1:]) / 2) ** (freedom - 1) * np.diff(angles))
    return math.sqrt(freedom) / math.tan(np.interp(2 * alpha * areas[-1], areas, angles[1:]))


def _unrest(evidence: Sequence[_Evidence]) -> float:
    """How unsteady the machine is: within a run, or by its copies from one run to the other."""
    return max(2 * median(e.scatter for e in evidence), median(abs(e.copy_change) for e in evidence))


def _is_cpu(timer: str, unrest: float) -> bool:
    # OpenCL has one timer for both kinds of device.
    return timer == HOST_TIMER or (timer not in (GRAPH_TIMER, EVENT_TIMER) and unrest > _GPU_LIKE_UNREST)


def _judge_on_cpu(evidence: Sequence[_Evidence], limit: float) -> Iterator[Change]:
    drift = min(_CPU_DRIFT[0] + _unrest(evidence), _CPU_DRIFT[1])
    objections = {"slower": _objection(evidence, 1), "faster": _objection(evidence, -1)}
    for each in evidence:
        change = _judge(each, limit, drift)
        if objection := objections.get(change.outcome):
            change = change._replace(outcome="too noisy", remark=objection)
        yield change


def _objection(evidence: Sequence[_Evidence], sign: int) -> str:
    """Why not to believe that times rose (`sign` 1) or fell (-1)."""
    if any(sign * each.copy_change > _STALLED_COPY for each in evidence):
        return "the slower run was short of cores"
    shifts = [min(sign * reading for reading in each.best_readings) for each in evidence]
    for share, least, factor in _CPU_QUORUMS:
        count = sum(shift > math.log(factor) for shift in shifts)
        if count >= least and count > share * len(shifts):
            return ""
    return "too few workloads agree"


def _judge(evidence: _Evidence, limit: float, drift: float) -> Change:
    doubt = math.hypot(evidence.margin, drift)
    low, high = min(evidence.readings) - doubt, max(evidence.readings) + doubt
    span = (math.exp(low), math.exp(high))
    if low > limit or high < -limit:
        if evidence.throttling * evidence.change > 0:
            return Change("too noisy", *span, "the slower run was throttled")
        return Change("slower" if low > limit else "faster", *span)
    same = abs(evidence.change) <= limit and high - low <= 2 * limit
    return Change("same" if same else "too noisy", *span)
