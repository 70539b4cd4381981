"""One value for each axis, made into a consistent case."""

import math
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from rope_bench._cases import scaling
from rope_bench._cases.case import (
    AXES,
    BY_LENGTH,
    COUNTED,
    FREEZING,
    INDEXED_TABLES,
    MIXED_LAYOUTS,
    PROMPTS,
    RAGGED,
    ROW_TABLES,
    STRIDED_POSITIONS,
    Case,
    all_axes,
)
from rope_bench._stages.spec import Impossible as Impossible
from rope_bench._stages.spec import Spec
from rope_bench._stages.specs import OPTIONAL

_OPEN: dict[str, Any] = all_axes(Case()) | {"rotary_dim": 1.0, "output_pairing": "same"}
_RELATIVE_AXES = ("k_heads", "rotary_dim", "rotary_start", "output_pairing", "sections")
_LARGEST_TABLE = 2**24
_DEFAULT_MAX_POSITION = 40
_DEFAULT_SECTIONS = {"blocked": (2, 3, 3), "alternating": (6, 5, 5), "imrope": (11, 10, 10, 1)}


def resolve(values: Mapping[str, Any]) -> Case:
    """Axes that have no effect are set to their defaults, so that equal tests are equal cases."""
    axes = _OPEN | dict(values)
    _fit_heads(axes)
    _fit_span(axes)
    _fit_factors(axes)
    _fit_positions(axes)
    _fit_use(axes)
    _fit_stages(axes)
    if axes["output_pairing"] == "same":
        axes["output_pairing"] = axes["pairing"]
    if axes["inplace"] or axes["layout"] == "contiguous":
        axes["out_layout"] = "same"
    if axes["layout"] == "expanded" and axes["inplace"]:
        raise Impossible("an expanded tensor cannot be written in place")
    case = Case(**axes)
    try:
        scaling.frequencies(case)
    except ValueError as error:
        raise Impossible(str(error)) from None
    return case


def vary(case: Case, **changes: Any) -> Case | None:
    """The case with some axes changed, or None if there is no such case. A whole-head span stays whole."""
    axes = all_axes(case)
    if not case.partial:
        axes["rotary_dim"] = 1.0
    if changes.get("scaling", case.scaling) != case.scaling:
        axes["scaling_parameters"] = ""
    try:
        return resolve(axes | changes)
    except Impossible:
        return None


def rotated_width(head_dim: int, share: float) -> int:
    return max(2, int(head_dim * share) // 2 * 2)


def has_value(row: Mapping[str, Any], key: str, value: Any) -> bool:
    """Whether a row has a value that is spelled as in a suite, where some depend on the other axes."""
    match key, value:
        case "rotary_dim", float():
            value = rotated_width(row["head_dim"], value)
        case "k_heads", float():
            value = round(row["heads"] * value)
        case "rotary_start", "end":
            value = row["head_dim"] - row["rotary_dim"]
        case "output_pairing", "same":
            value = row["pairing"]
        case "sections", "blocked" | "alternating" | "imrope":
            return bool(row[key].startswith(value))
        case "table_dtype", "float32" if row["dtype"] == "float32":
            return True
        case "scaling", _:
            return value in (row[key], row[key] + row["scaling_parameters"])
    return bool(row[key] == value)


def takes(case: Case, axis: str, values: Collection[object]) -> bool:
    """Whether the case has one of these values, as a suite spells them."""
    if axis not in _RELATIVE_AXES or isinstance(values, range):
        return getattr(case, axis) in values
    row = {name: getattr(case, name) for name in (axis, "heads", "head_dim", "rotary_dim", "pairing")}
    return any(has_value(row, axis, value) for value in values)


def _fit_heads(axes: dict[str, Any]) -> None:
    if isinstance(share := axes["k_heads"], float):
        axes["k_heads"] = round(axes["heads"] * share)
        if not math.isclose(axes["k_heads"], axes["heads"] * share):
            raise Impossible(f"{share:g} of {axes['heads']} heads is no whole count of key heads")


def _fit_span(axes: dict[str, Any]) -> None:
    head_dim, width = axes["head_dim"], axes["rotary_dim"]
    if isinstance(width, float):
        width = axes["rotary_dim"] = rotated_width(head_dim, width)
    if width > head_dim:
        raise Impossible(f"rotary_dim {width} is wider than head_dim {head_dim}")
    if axes["rotary_start"] == "end":
        axes["rotary_start"] = head_dim - width
    if axes["rotary_start"] + width > head_dim:
        raise Impossible(
            f"rotary_start {axes['rotary_start']} and rotary_dim {width} reach past head_dim {head_dim}"
        )


def _fit_factors(axes: dict[str, Any]) -> None:
    axes["scaling"], brace, parameters = axes["scaling"].partition("{")
    if brace:
        axes["scaling_parameters"] = brace + parameters
    source, pairs = axes["source"], axes["rotary_dim"] // 2
    if axes["scaling"] in ("proportional", "axial") and axes["rotary_dim"] != axes["head_dim"]:
        raise Impossible(f"{axes['scaling']} scaling rotates the whole head")
    if axes["scaling"] == "dynamic" and pairs == 1:
        raise Impossible("dynamic scaling needs more than one pair")
    if axes["scaling"] == "axial":
        if pairs % 2 or source in INDEXED_TABLES:
            raise Impossible("axial scaling needs an even number of pairs, and positions")
        axes["sections"] = "blocked:1,1"
    if source == "angles":
        axes["table_of"] = "factors"
    if "angles" in (source, axes["table_of"]) or axes["dtype"] == "float32":
        axes["table_dtype"] = "same"
    if source not in ROW_TABLES:
        axes["spare_rows"] = 0
    if source in INDEXED_TABLES:
        axes |= {"positions": "sequence", "sections": "none"}
    if source == "head-table" and axes["k_heads"]:
        axes["k_heads"] = axes["heads"]  # one table serves q and k
    if axes["sections"] != "none":
        axes["sections"] = _fit_sections(axes["sections"], pairs, axes["scaling"])


def _fit_sections(sections: str, pairs: int, rope_type: str) -> str:
    layout, sizes = scaling.section_sizes(sections)
    if layout == "alternating" and len(sizes) == 2 and rope_type != "per-axis":
        raise Impossible("two axes alternate only under per-axis scaling")
    try:
        sizes = scaling.shared_out(pairs, sizes or _DEFAULT_SECTIONS[layout])
    except ValueError:
        raise Impossible(f"{pairs} pairs cannot be shared among sections {sections}") from None
    return f"{layout}:{','.join(map(str, sizes))}"


@cache
def _idle_axes(chain: tuple[Spec, ...]) -> dict[str, Any]:
    """The axes that belong to no stage of this chain, with their defaults."""
    names = {"", *(spec.name for spec in chain)}
    return {name: a.default for name, a in AXES.items() if names.isdisjoint((a.stage, *a.shared_with))}


def _fit_stages(axes: dict[str, Any]) -> None:
    chain = tuple(spec for spec in OPTIONAL if axes[spec.name] != "none")
    axes |= _idle_axes(chain)
    if axes["arguments"] == "rewritten-weights" and not any(spec.has_weights(axes) for spec in chain):
        raise Impossible("no stage of this chain has weights or scales to rewrite")
    if axes["context"] == "frozen-weights" and not any(spec.has_weights(axes) for spec in chain):
        raise Impossible("no stage of this chain has weights to freeze")
    for spec in chain:
        if (axes["backward"] or axes["context"] == "autograd") and not spec.differentiable:
            raise Impossible(f"a chain with {spec.name} has no backward pass")
        spec.fit(axes)


def _fit_use(axes: dict[str, Any]) -> None:
    if axes["layout"] in MIXED_LAYOUTS and not axes["k_heads"]:
        raise Impossible(f"layout {axes['layout']} needs key heads")
    if axes["calls"] == "overtaken" and not axes["backward"]:
        raise Impossible("only a backward pass can be overtaken")
    if axes["context"] in FREEZING and not axes["backward"]:
        raise Impossible("only a backward pass has inputs that are frozen")
    if axes["backward"] and axes["context"] in ("no-grad", "inference"):
        axes["context"] = "plain"  # a backward pass needs a graph
    if axes["calls"] == "decoding":
        if axes["source"] not in ("position-table", "angles") or axes["positions"] != "offset":
            raise Impossible("a decoding loop passes an offset for each sequence")
        if axes["backward"] or axes["scaling"] in BY_LENGTH:
            raise Impossible("a decoding loop has no backward pass, and keeps its frequencies")
    if axes["packed_v"] and axes["layout"] != "packed-qkv":
        raise Impossible("packed_v needs the layout packed-qkv")
    if axes["positions"] in RAGGED and (axes["batch"] != 1 or axes["sections"] != "none"):
        raise Impossible("ragged sequences lie end to end in one batch row, with one position axis")
    arguments, source = axes["arguments"], axes["source"]
    if arguments in STRIDED_POSITIONS and source not in ("position-table", "angles"):
        raise Impossible(f"with source {source}, no positions are passed")
    if arguments == "expanded-positions" and axes["positions"] not in ("sequence", "shared"):
        raise Impossible("only positions that all batch rows share can be expanded")
    if arguments in ("table-halves", "rewritten-tables") and source == "angles":
        raise Impossible("with source angles, no tables are passed")
    if arguments in ("rewritten-tables", "rewritten-weights") and axes["backward"]:
        raise Impossible("a table or a weight cannot change between a forward pass and its backward pass")


def _fit_positions(axes: dict[str, Any]) -> None:
    kind = axes["positions"]
    largest = axes["max_position"] or _DEFAULT_MAX_POSITION
    if kind in (*PROMPTS, *RAGGED) and axes["scaling"] in BY_LENGTH:
        raise Impossible(f"{kind} positions have no fixed length, on which {axes['scaling']} scaling depends")
    if kind in ("offset", "tree", "repeat", "ragged-offset"):
        largest = max(largest, axes["seq"] - 1 + axes["batch"])
    axes["max_position"] = 0 if kind in COUNTED else largest
    if axes["source"] == "position-table" and (kind == "negative" or axes["max_position"] > _LARGEST_TABLE):
        raise Impossible(f"a table by position id holds positions 0 to {_LARGEST_TABLE} only")
