"""Error against position."""

import math

import pandas as pd

from rope_bench._reports.accuracy import that_ran
from rope_bench._reports.text import error_size
from rope_bench._results.rows import NAN_RATIO

_GOOD = "as good as the dtype allows"


def precision_lines(rows: pd.DataFrame) -> list[str]:
    """One sentence for each backend and dtype that ran the precision suite."""
    ran = that_ran(rows[rows["grid"] == "precision"])
    return [
        f"{label}, {dtype}: {_reach(own)}"
        for (label, dtype), own in ran.groupby(["label", "dtype"], sort=False)
    ]


def _reach(rows: pd.DataFrame) -> str:
    # A case without a ratio (it crashed, or gave NaN) is not a good one.
    good = (rows["precision_ratio"] <= 1).groupby(rows["max_position"]).all()
    holds = good.index[good.cummin()]
    last = good.index[-1]
    furthest = rows[rows["max_position"] == last]
    error = furthest["max_abs_error"].max()
    if len(holds) == len(good):
        return f"{_GOOD} up to position {last:,}, the largest tested (error {error_size(error)})"
    if furthest[NAN_RATIO].any():
        ending = f"at {last:,} the result is NaN"
    elif math.isnan(error):
        ending = f"at {last:,} there is no result"
    else:
        ending = f"at {last:,} the error is {error_size(error)}"
    if holds.empty:
        return f"not {_GOOD} even at position {good.index[0]:,}; {ending}"
    return f"{_GOOD} up to position {holds[-1]:,}; {ending}"


def position_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that show best how the error grows with the position."""
    measured = rows[rows["max_abs_error"].notna() & (rows["max_position"] > 0)]
    precision = measured[measured["grid"] == "precision"]
    if not precision.empty:
        return precision
    # Absolute errors compare only between inputs of one size.
    return measured[(measured["source"] == "angles") & (measured["data"] == "normal")]
