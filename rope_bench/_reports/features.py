"""The backend × feature matrix."""

import pandas as pd

from rope_bench._cases.case import Case
from rope_bench._reports.accuracy import passed_cell
from rope_bench._reports.table import Cell, Group, Table

_AXES = (
    "source",
    "layout",
    "pairing",
    "positions",
    "scaling",
    "data",
    "context",
    "calls",
    "arguments",
    "norm",
    "fp8",
    "store",
    "cache_layout",
)


def feature_tables(rows: pd.DataFrame) -> list[Table]:
    """One table for each kind of feature that the run varied."""
    labels = list(rows["label"].unique())
    outcomes = rows[["label", "status"]]
    kinds = {"option": _options(rows)}
    for axis in (*_AXES, "grid"):
        values = sorted(rows[axis].unique()) if axis != "grid" else list(rows[axis].unique())
        if values != [getattr(Case(), axis, "")]:
            kinds[axis] = {value: rows[axis] == value for value in values}
    tables = []
    for kind, features in kinds.items():
        lines = [_line(name, outcomes[chosen], labels) for name, chosen in features.items() if chosen.any()]
        tables.append(Table(kind, [kind, *labels], "<" + ">" * len(labels), [Group("", lines)]))
    return [table for table in tables if table]


def _options(rows: pd.DataFrame) -> dict[str, pd.Series]:
    return {
        "q and k": rows["k_heads"] > 0,
        "partial rotation": rows["rotary_dim"] != rows["head_dim"],
        "offset span": rows["rotary_start"] > 0,
        "changed pairing": rows["output_pairing"] != rows["pairing"],
        "conjugate": rows["conjugate"],
        "in place": rows["inplace"],
        "backward": rows["backward"],
        "float32 tables": rows["table_dtype"] == "float32",
        "multi-axis": rows["sections"] != "none",
    }


def _line(name: str, outcomes: pd.DataFrame, labels: list[str]) -> list[Cell]:
    statuses = dict(iter(outcomes["status"].groupby(outcomes["label"])))
    return [Cell(name), *(passed_cell(statuses.get(label, outcomes["status"][:0])) for label in labels)]
