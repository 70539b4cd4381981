"""What the rows say about correctness: errors, and what was left out."""

from collections.abc import Sequence

import pandas as pd

from rope_bench._cases.case import SHORT_DTYPES
from rope_bench._reports.table import Cell, Group, Table, Tone
from rope_bench._reports.text import ABSENT, NUMBER, error_size, one_line, ratio
from rope_bench._results.records import FAILING, FindingRecord
from rope_bench._results.rows import NAN_RATIO

_REASONS_SHOWN = 3
_DTYPE_ORDER = ("float64", "float32", "bfloat16", "float16")


def that_ran(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["status"] != "unsupported"]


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
    return Cell(f"{passed:,}/{ran:,}", tone)


def error_table(rows: pd.DataFrame) -> Table:
    rows = rows[["label", "dtype", "status", "data", "bound_ratio", "max_abs_error", NAN_RATIO]]
    dtypes = dtypes_of(rows)
    lines = [
        [Cell(str(label)), *(_error_cell(own[own["dtype"] == dtype]) for dtype in dtypes)]
        for label, own in rows.groupby("label", sort=False)
    ]
    caption = "Passed/run, then the worst error ÷ its bound (1 is the limit) and the largest absolute error"
    if (rows["data"] == "huge").any():
        caption += ", which leaves out cases with huge inputs"
    return Table("Errors", ["backend", *dtypes], "<" + ">" * len(dtypes), [Group("", lines)], [caption + "."])


def _error_cell(rows: pd.DataFrame) -> Cell:
    cell = passed_cell(rows["status"])
    if rows[NAN_RATIO].any():
        return cell._replace(detail="NaN")
    if rows["bound_ratio"].isna().all():
        return cell
    largest = rows["max_abs_error"][rows["data"] != "huge"].max()
    return cell._replace(detail=f"{ratio(rows['bound_ratio'].max())} · {error_size(largest)}")


def unsupported_table(rows: pd.DataFrame) -> Table:
    return _reason_table("Unsupported", rows[rows["status"] == "unsupported"])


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
            (size, one_line(first, 200) + " (and the like)" * (variants > 1))
            for size, first, variants in ranked.head(_REASONS_SHOWN).itertuples(index=False)
        ]
        if rest := ranked["size"].iloc[_REASONS_SHOWN:].sum():
            shown.append((rest, "other reasons"))
        lines += [[Cell(str(label)), Cell(f"{size:,}"), Cell(reason)] for size, reason in shown]
    return Table(title, ["backend", "cases", "reason"], "<><", [Group("", lines)])
