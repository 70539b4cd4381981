"""What the rows say about correctness: errors, how they grow with the position, and what was left out."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import pandas as pd

from rope_bench._cases.case import SHORT_DTYPES
from rope_bench._reports.table import Cell, Group, Table, Tone
from rope_bench._reports.text import ABSENT, NUMBER, error_size, one_line, ratio
from rope_bench._results.reading import NAN_RATIO
from rope_bench._results.records import FAILING, FindingRecord
from rope_bench._stages.specs import OPTIONAL
from rope_reference._bound import EXACT_ANGLE_ERROR, FORMATS

_REASONS_SHOWN = 3
_DTYPE_ORDER = ("float64", "float32", "bfloat16", "float16")
_ROUNDOFFS = 8  # an error of more than this many, on inputs of about size 1, needs explaining
_CASTS = [spec for spec in OPTIONAL if spec.casts_to]
_IN_FP8 = "from rounding to fp8"
_DRIFTS = "under which the error may grow with the position"
_REMARKS = {
    _IN_FP8: "whose largest values are 32 apart",
    "allowed by angles=float32": _DRIFTS,
    "allowed by angles=fast": _DRIFTS,
    "allowed by arithmetic=native": "under which it may round at every step",
}
_CAPTIONS = [
    "largest error: the distance from the exact result, for random inputs of typical size 1. "
    "Where cases broke their bound, only those count.",
    "error ÷ bound: the worst of all cases; 1.00 or less passes. A correct kernel comes close to 1.00 "
    "in 16 bits, since rounding its result takes nearly the whole bound.",
]
_NOT_FINITE = "nan or inf"
_GOOD = "as good as the dtype allows"


def that_ran(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["status"] != "unsupported"]


def cause_of(row: Any) -> str:
    return row.cause if isinstance(row.cause, str) else ""


def dtypes_of(rows: pd.DataFrame) -> list[str]:
    present = set(rows["dtype"].unique())
    return [dtype for dtype in _DTYPE_ORDER if dtype in present] + sorted(present - set(SHORT_DTYPES))


def passed_cell(statuses: pd.Series) -> Cell:
    """Passed out of run."""
    counts = statuses.value_counts()
    passed, ran = counts.get("pass", 0), len(statuses) - counts.get("unsupported", 0)
    if not ran:
        return Cell(ABSENT, "muted")
    tone: Tone = "bad" if counts.index.isin(FAILING).any() else "good" if passed == ran else "warn"
    return Cell(f"{passed:,} of {ran:,}", tone)


def error_table(rows: pd.DataFrame) -> Table:
    groups = [
        Group(str(label), [_error_line(*part) for part in _by_result_dtype(own)])
        for label, own in that_ran(rows).groupby("label", sort=False)
    ]
    columns = ["dtype", "cases passed", "largest error", "error ÷ bound", "notes"]
    notes = {row[-1].text for group in groups for row in group.rows}
    captions = _CAPTIONS + [f"{note}, {remark}." for note, remark in _REMARKS.items() if note in notes]
    return Table("Accuracy", columns, "<>>><", groups, captions, grouped_by="kernel")


def exactness(rows: pd.DataFrame) -> str:
    """How exact the passes of one kernel are, as a sentence. A cast's coarse steps would hide the rest."""
    passes = rows[rows["status"] == "pass"]
    plain = passes[_casts(passes) == ""]
    if (row := _largest_error(plain if len(plain) else passes)) is None:
        return ""
    why = _why_large(row)
    ending = f"{why}, {_REMARKS[why]}" if why in _REMARKS else why or "within its bound"
    size = f"{error_size(row.max_abs_error)} ({row.dtype})"
    if (rows["status"] == "xfail").any():
        return f"Outside its known failures, its largest error is {size}"
    return f"Its largest error is {size}, {ending}"


def _casts(rows: pd.DataFrame) -> "pd.Series[str]":
    """For each row, the coarse format of its results, if they have one."""
    casts = pd.Series("", index=rows.index)
    for spec in _CASTS:
        casts[rows[spec.name] != "none"] = spec.casts_to
    return casts


def _by_result_dtype(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    for dtype in dtypes_of(rows):
        own = rows[rows["dtype"] == dtype]
        for cast, part in own.groupby(_casts(own)):
            yield f"{dtype} to {cast}" if cast else dtype, part


def _error_line(dtype: str, rows: pd.DataFrame) -> list[Cell]:
    row, worst = _largest_error(rows), rows["bound_ratio"].max()
    error = math.inf if rows[NAN_RATIO].any() else row.max_abs_error if row else math.nan
    size, share = error_words(error, worst)
    if math.isinf(error):
        # Outputs start as NaN, so that one which is never written shows.
        note = "output left unwritten" if (rows["cause"] == "unwritten").any() else "an output is not finite"
    else:
        note = "off where its bound is 0" if math.isinf(worst) else _why_large(row) if row else ""
    passed = passed_cell(rows["status"])
    tone: Tone = "bad" if passed.tone == "bad" else "warn"
    return [Cell(dtype), passed, Cell(size), Cell(share, tone if worst > 1 else "plain"), Cell(note, tone)]


def error_words(error: float, bound_ratio: float) -> tuple[str, str]:
    """An infinite error is how an output that is not finite is stored, and its reason says nan or inf."""
    if math.isinf(error):
        return _NOT_FINITE, _NOT_FINITE
    return error_size(error), "∞" if math.isinf(bound_ratio) else ratio(bound_ratio)


def _largest_error(rows: pd.DataFrame) -> Any:
    """Of the cases that break the bound; or else on ordinary inputs, as an error scales with its input."""
    measured = rows[rows["max_abs_error"].notna()]
    choices = (measured[measured["bound_ratio"] > 1], measured[measured["data"] == "normal"])
    largest = next(filter(len, choices), measured).nlargest(1, "max_abs_error")
    return next(largest.itertuples(index=False), None)


def _why_large(row: Any) -> str:
    """What accounts for an error that the dtype's own rounding does not."""
    if row.data != "normal":
        return f"on {row.data} inputs"
    if row.status != "pass":
        return ""
    if any(getattr(row, spec.name) != "none" for spec in _CASTS):
        return _IN_FP8
    rounding = max(FORMATS[row.dtype].roundoff, EXACT_ANGLE_ERROR) if row.dtype in FORMATS else math.inf
    if row.source == "angles" and row.angles != "exact" and row.max_abs_error > _ROUNDOFFS * rounding:
        return f"allowed by angles={row.angles}"
    if row.arithmetic == "native" and row.dtype in ("bfloat16", "float16"):
        return "allowed by arithmetic=native"
    return ""


def unsupported_table(rows: pd.DataFrame) -> Table:
    return _reason_table("Unsupported cases, which did not run", rows[rows["status"] == "unsupported"])


def unexplained_table(rows: pd.DataFrame, findings: Sequence[FindingRecord]) -> Table:
    """The failures of backends that have no finding, as when a run is interrupted before its diagnosis."""
    explained = {finding.backend for finding in findings}
    chosen = rows["status"].isin(FAILING) & ~rows["label"].isin(explained)
    return _reason_table("Failures without a diagnosis", rows[chosen])


def _reason_table(title: str, rows: pd.DataFrame) -> Table:
    lines = []
    for label, reasons in rows["reason"].groupby(rows["label"], sort=False):
        # Reasons that differ only in a number, such as the memory needed, are one reason.
        kinds = reasons.groupby(reasons.str.replace(NUMBER, "#", regex=True), sort=False)
        ranked = kinds.agg(["size", "first", "nunique"]).sort_values("size", ascending=False, kind="stable")
        shown = [
            (size, one_line(first, 200) + (" (and the like)" if variants > 1 else ""))
            for size, first, variants in ranked.head(_REASONS_SHOWN).itertuples(index=False)
        ]
        if rest := ranked["size"].iloc[_REASONS_SHOWN:].sum():
            shown.append((rest, "other reasons"))
        lines += [[Cell(str(label)), Cell(f"{size:,}"), Cell(reason)] for size, reason in shown]
    return Table(title, ["kernel", "cases", "reason"], "<><", [Group("", lines)])


def precision_lines(rows: pd.DataFrame) -> list[str]:
    """One sentence for each backend and dtype that ran the precision suite."""
    return [f"{label}, {dtype}: {_reach(own)}" for (label, dtype), own in precision_series(rows).items()]


def precision_series(rows: pd.DataFrame) -> dict[tuple[Hashable, ...], pd.DataFrame]:
    """The rows of the precision suite, by backend and dtype."""
    own = rows[rows["grid"] == "precision"]
    # A case past the end of its bound is no pass, but its error was measured.
    ran = own[(own["status"] != "unsupported") | own["max_abs_error"].notna()]
    return dict(iter(ran.groupby(["label", "dtype"], sort=False)))


def good_until(rows: pd.DataFrame) -> int | None:
    """The last position before the first at which one kernel is worse than its dtype."""
    # A case without a ratio (it crashed, or gave NaN) is not a good one.
    good = (rows["precision_ratio"] <= 1).groupby(rows["max_position"]).all()
    return max(good.index[good.cummin()], default=None)


def _reach(rows: pd.DataFrame) -> str:
    reach, last = good_until(rows), rows["max_position"].max()
    furthest = rows[rows["max_position"] == last]
    error = furthest["max_abs_error"].max()
    if reach == last:
        return f"{_GOOD} up to position {last:,}, the largest tested (error {error_size(error)})"
    if furthest[NAN_RATIO].any() or math.isinf(error):
        ending = f"at {last:,} the result is {_NOT_FINITE}"
    elif math.isnan(error):
        ending = f"at {last:,} there is no result"
    else:
        ending = f"at {last:,} the error is {error_size(error)}"
        if (furthest["bound_ratio"] <= 1).all():
            ending += f", which angles={furthest['angles'].iloc[0]} allows"
    if reach is None:
        return f"not {_GOOD} even at position {rows['max_position'].min():,}; {ending}"
    return f"{_GOOD} up to position {reach:,}; {ending}"


def position_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that show best how the error grows with the position."""
    measured = rows[rows["max_abs_error"].notna() & (rows["max_position"] > 0)]
    precision = measured[measured["grid"] == "precision"]
    if not precision.empty:
        return precision
    # Absolute errors compare only between inputs of one size.
    return measured[(measured["source"] == "angles") & (measured["data"] == "normal")]
