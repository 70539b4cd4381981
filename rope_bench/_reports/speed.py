"""What the tables, charts and advice on timings share: which rows are rivals, and which of them lead."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import pandas as pd

from rope_bench._cases.case import AXES, SHORT_DTYPES
from rope_bench._devices import DEFAULT_CACHE, EVENT_TIMER
from rope_bench._reports.accuracy import that_ran
from rope_bench._reports.text import joined
from rope_bench._results.reading import grouped_by
from rope_bench._results.records import METHOD
from rope_bench._wording import axis_setting

# Backends take a workload's other axes in the form that they support, so case ids do not line up.
GRID_AND_SHAPE = ["grid", "dtype", "batch", "seq", "heads", "k_heads", "head_dim"]
_WORKLOAD = [*GRID_AND_SHAPE, "cache", "method"]
OTHER_AXES = [axis for axis in AXES if axis not in _WORKLOAD]
_FLAGS = {"noisy": "noisy", "throttled": "throttled", "above_ceiling": "above ceiling"}
DECODING, PREFILL, BACKWARD = PHASES = ("decoding", "prefill", "the backward pass")
EARLIER = "earlier method"
_FLOOR_SHARE = 1 / 4  # of the copy's time
# One kernel differs by nearly this much from one process to the next.
_AS_FAST, _AS_FAST_US = 1.004, 0.05


def timed(rows: pd.DataFrame) -> pd.DataFrame:
    if "time_us" not in rows:  # no run among them is a `perf`
        return rows[:0]
    return rows[(rows["status"] == "pass") & (rows["time_us"] > 0)]


def machines(rows: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """The rows of the runs on each device. A run that used several devices counts under its main one."""
    ran = that_ran(rows)
    main = ran.groupby("run")["device"].agg(lambda devices: devices.value_counts().index[0])
    return [(str(device), own) for device, own in rows.groupby(rows["run"].map(main), sort=False)]


def workload_lines(rows: pd.DataFrame) -> list[tuple[str, list[Any]]]:
    """Each line of a table, phase by phase: its heading, and a row of each kernel as a named tuple."""
    in_order: Iterator[Any] = rows.sort_values(["run", "ordinal"], kind="stable").itertuples(index=False)
    backends = {label: place for place, label in enumerate(rows["label"].unique())}
    lines = []
    for line in grouped_by(in_order, attrgetter(*_WORKLOAD)).values():
        line.sort(key=lambda row: backends[row.label])
        own_rows = grouped_by(line, attrgetter("label")).values()
        varied = {axis for own in own_rows for axis in differing_axes(own)}
        parts: dict[str, list[Any]] = {}
        for row in line:
            settings = (axis_setting(axis, getattr(row, axis)) for axis in OTHER_AXES if axis in varied)
            parts.setdefault(" ".join([workload_name(row), *settings]), []).append(row)
        for heading, part in parts.items():
            lines.append((heading, list(map(_typical, grouped_by(part, attrgetter("label")).values()))))
    return sorted(lines, key=lambda line: PHASES.index(phase_of(line[1][0])))


def _typical(repeats: list[Any]) -> Any:
    """Of one kernel's runs of a workload: one that failed, or else the middle one. The best would flatter."""
    failed = (row for row in repeats if not is_timed(row))
    return next(failed, sorted(repeats, key=attrgetter("time_us"))[len(repeats) // 2])


def phase_of(row: Any) -> str:
    return BACKWARD if row.backward else DECODING if row.seq == 1 else PREFILL


def workload_name(row: Any) -> str:
    heads = f"{row.heads}+{row.k_heads}" if row.k_heads else row.heads
    dtype = SHORT_DTYPES.get(row.dtype, row.dtype)
    shape = f"{dtype}, batch {row.batch}, seq {row.seq}, {heads} heads of {row.head_dim}"
    return joined(joined(row.grid, shape, by=": "), mode_name(row.cache, row.method))


def mode_name(cache: object, method: object) -> str:
    """Nothing for the default mode."""
    return joined("" if cache == DEFAULT_CACHE else f"--cache {cache}", "" if method == METHOD else EARLIER)


def mode_suffix(cache: object, method: object) -> str:
    """The end of a sentence about times; nothing for the default mode."""
    if method != METHOD:
        return f" by the {EARLIER}, with --cache {cache}"
    return "" if cache == DEFAULT_CACHE else f" with --cache {cache}"


def is_near_floor(rows: pd.DataFrame) -> "pd.Series[bool]":
    """Whether even the copy's time is much that of a launch, so that a share of it says little."""
    return rows["floor_us"] > _FLOOR_SHARE * rows["copy_us"]


def differing_axes(rows: list[Any]) -> list[str]:
    if len(rows) < 2:
        return []
    axes = [axis for axis in OTHER_AXES if len({getattr(row, axis) for row in rows}) > 1]
    if all(row.output_pairing == row.pairing for row in rows):
        return [axis for axis in axes if axis != "output_pairing"]
    return axes


def is_timed(row: Any) -> bool:
    return bool(row.status == "pass" and row.time_us > 0)


def is_ranked(row: Any) -> bool:
    return is_timed(row) and not row.above_ceiling


def fastest(rows: list[Any]) -> Any:
    return min(filter(is_ranked, rows), key=lambda row: row.time_us, default=None)


def leaders(rows: list[Any]) -> list[Any]:
    """Times whose confidence intervals overlap, or nearly, share the first place."""
    if (best := fastest(rows)) is None:
        return []
    limit = max(_AS_FAST * best.time_high_us, best.time_high_us + _AS_FAST_US)
    return [row for row in filter(is_ranked, rows) if row is best or row.time_low_us <= limit]


def copy_share(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"


def timing_flags(row: Any) -> list[str]:
    flags = [word for column, word in _FLAGS.items() if getattr(row, column)]
    return [*flags, "launch gaps"] if row.timer == EVENT_TIMER else flags
