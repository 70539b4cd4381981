"""How the work of two timed rows differs. Each kernel takes a workload in the form that it supports."""

import re
from typing import Any

from rope_bench._reports.speed import differing_axes
from rope_bench._wording import axis_setting

# What a kernel does at a value of an axis; None stands for any other value. What costs most comes first.
_DOES: dict[str, dict[object, str]] = {
    "norm": {"none": "applies no norm", "head": "norms each head", "token": "norms all heads together"},
    "fp8": {"none": "casts nothing to fp8", None: "casts {} to fp8"},
    "store": {"none": "writes no cache", None: "writes {} to the cache"},
    "weights": {"none": "applies no norm weights", None: "applies norm weights"},
    "source": {
        "angles": "computes cos and sin itself",
        "position-table": "looks cos and sin up by position",
        None: "is handed each token's cos and sin",
    },
    "table_of": {"angles": "reads a table of angles", "factors": "reads tables of cos and sin"},
    "rotary_dim": {None: "rotates {} channels of each head"},
    "inplace": {True: "works in place", False: "writes to new tensors"},
    "pairing": {"adjacent": "pairs neighbouring channels", "half": "pairs the halves of a head"},
    "layout": {"packed-qkv": "reads a packed QKV tensor", None: "reads {} tensors"},
    "table_dtype": {"float32": "reads float32 tables", "same": "reads tables in the dtype of q"},
    "cache_layout": {
        "dense": "keeps k and v in two caches",
        **dict.fromkeys(("k-then-v", "v-then-k"), "keeps k and v in one cache"),
        None: "writes a {} cache",
    },
    "arguments": {"table-halves": "reads cos and sin from one table", "plain": "reads cos and sin apart"},
    "positions": {"sequence": "counts positions from 0", None: "takes {} positions"},
    "position_dtype": {None: "reads {} positions"},
    "scale": {"divide": "divides by its fp8 scales", "multiply": "multiplies by its fp8 scales"},
    "out_layout": {"contiguous": "writes contiguous results", "same": "writes results in its input's layout"},
}
# These axes say nothing more where the other one differs too.
_FOLLOWS = {"packed_v": "layout", "out_layout": "layout", "arguments": "source", "weights": "norm"}
# No row counts launches, but an engine's adapter names a second one in its `library`, with any condition.
_SECOND_LAUNCH = re.compile(r"a second launch.*")


def differences(row: Any, others: list[Any]) -> list[str]:
    """What this row's kernel does where one of the others does something else."""
    axes = differing_axes([row, *others])
    shown = [
        axis for axis in dict.fromkeys((*_DOES, *axes)) if axis in axes and _FOLLOWS.get(axis) not in axes
    ]
    if row.source == "angles" and "table_dtype" in shown:
        shown.remove("table_dtype")
    return [_doing(axis, getattr(row, axis)) for axis in shown]


def extra_launch(row: Any) -> list[str]:
    return [] if row.store == "none" else [f"takes {s}" for s in _SECOND_LAUNCH.findall(str(row.library))]


def _doing(axis: str, value: object) -> str:
    words = _DOES.get(axis, {})
    template = words.get(value, words.get(None))
    return template.format(value) if template else f"runs with {axis_setting(axis, value)}"
