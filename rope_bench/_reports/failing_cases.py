"""The failing cases as data, which the HTML page's script filters, sorts and draws."""

import math
from typing import Any

import pandas as pd

from rope_bench._cases.case import AXES, Case, case_text
from rope_bench._reports.accuracy import error_words
from rope_bench._reports.table import split_at_code
from rope_bench._reports.text import STATUS_WORDS, printable
from rope_bench._results.reading import NAN_RATIO
from rope_bench._results.records import FAILING
from rope_bench._wording import axis_setting

CASES_HELD = 5000
_LONGEST_REASON = 1000
_MAIN_MENUS = ("kernel", "result", "cause", "grid", "dtype")


def failing_rows(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["status"].isin([*FAILING, "xfail"])]


def cases_data(failing: pd.DataFrame) -> dict[str, Any]:
    """`offered` names the columns that a bare word or a menu may mean, and `main` the first few menus."""
    rows = _fair_share(failing)
    errors = rows["max_abs_error"].mask(rows[NAN_RATIO], math.inf)
    ratios = rows["bound_ratio"].mask(errors == math.inf, math.inf)
    sizes, shares = zip(*map(error_words, errors, ratios), strict=True)
    cases = (Case(**dict(zip(AXES, axes, strict=True))) for axes in rows[list(AXES)].itertuples(index=False))
    columns = {
        "kernel": rows["label"],
        "result": rows["status"].map(STATUS_WORDS),
        **{name: rows[name].fillna("") for name in ("backend", "device", "status", "cause", "grid", "case")},
        **{axis: rows[axis].map(_spelled) for axis in AXES},
    }
    shown = {
        "axes": map(case_text, cases),
        "error": sizes,
        "ratio": shares,
        "error_order": errors.rank(method="dense", na_option="top").astype(int),
        "ratio_order": ratios.rank(method="dense", na_option="top").astype(int),
    }
    reasons = _coded(rows["reason"].map(_shortened))
    reasons["values"] = list(map(split_at_code, reasons["values"]))
    offered = [*_MAIN_MENUS, "device", *(axis for axis in AXES if _is_in_use(axis, rows))]
    return {
        "count": len(rows),
        "columns": {name: _coded(values) for name, values in columns.items()},
        "shown": {name: _coded(values) for name, values in shown.items()} | {"prose": reasons},
        "offered": list(dict.fromkeys(offered)),
        "main": _MAIN_MENUS,
    }


def _fair_share(failing: pd.DataFrame) -> pd.DataFrame:
    """Take from each kind of failure in turn, so that a common one cannot crowd out a rare one."""
    turn = failing.groupby(["label", "status", "cause"], dropna=False).cumcount()
    return failing.loc[turn.nsmallest(CASES_HELD).index.sort_values()]


def _is_in_use(axis: str, rows: pd.DataFrame) -> bool:
    """An axis has a value even where that means nothing, as when its stage is off."""
    if axis == "output_pairing":
        return bool((rows[axis] != rows["pairing"]).any())
    stages = [AXES[axis].stage, *AXES[axis].shared_with]
    return not stages[0] or bool((rows[stages] != "none").to_numpy().any())


def _spelled(value: object) -> str:
    """As `--set` spells it."""
    return axis_setting("", value).removeprefix("=")


def _shortened(reason: str) -> str:
    return reason if len(reason) <= _LONGEST_REASON else reason[:_LONGEST_REASON] + "…"


def _coded(values: Any) -> dict[str, list[Any]]:
    """The distinct values, and each row's place among them; no places if there is only one."""
    codes, distinct = pd.factorize(pd.Series([printable(str(value)) for value in values]))
    return {"values": list(distinct), "codes": codes.tolist() if len(distinct) > 1 else []}
