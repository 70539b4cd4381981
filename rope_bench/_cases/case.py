"""One test of a kernel. docs/suites.md describes every axis."""

import hashlib
import json
from typing import Any, Literal, TypeAlias

import msgspec

from rope_reference._pairs import Pairing

Dtype: TypeAlias = Literal["float32", "bfloat16", "float16", "float64"]
Layout: TypeAlias = Literal[
    "contiguous",
    "heads-first",
    "packed-qkv",
    "padded",
    "strided",
    "misaligned",
    "expanded",
    "sparse-batch",
    "sparse-seq",
    "sparse-heads",
]
Source: TypeAlias = Literal[
    "table", "position-table", "batch-table", "angles", "one-row", "head-table", "full-table"
]
Positions: TypeAlias = Literal[
    "sequence", "scattered", "offset", "shared", "packed", "boundary", "negative", "upper"
]
Scaling: TypeAlias = Literal[
    "none", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional", "axial"
]
Data: TypeAlias = Literal["normal", "asymmetric", "tiny", "huge", "cancelling", "nonfinite"]
Context: TypeAlias = Literal["plain", "autocast", "tf32", "busy-stream", "autograd"]
Calls: TypeAlias = Literal[
    "once", "longer", "shorter", "other-base", "other-positions", "other-dtype", "other-width"
]

INDEXED_TABLES = ("table", "one-row")  # the sources whose row depends on no position
ROW_TABLES = (*INDEXED_TABLES, "position-table")  # the sources that are [rows, pairs]
ITEM_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
SHORT_DTYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}


class Case(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True, gc=False):
    """A small value that determines a kernel's inputs. Its attributes are the result columns.

    The id hashes the attributes that differ from these defaults, so a default must never change,
    and a new axis leaves old ids as they are.
    """

    dtype: Dtype = "float32"
    batch: int = 2
    seq: int = 7
    heads: int = 4
    k_heads: int = 0
    head_dim: int = 32
    rotary_dim: int = 32
    rotary_start: int = 0
    pairing: Pairing = "half"
    output_pairing: Pairing = "half"
    conjugate: bool = False
    backward: bool = False
    inplace: bool = False
    layout: Layout = "contiguous"
    out_layout: Literal["same", "contiguous"] = "same"
    source: Source = "table"
    table_dtype: Literal["same", "float32"] = "same"
    spare_rows: int = 0
    positions: Positions = "sequence"
    max_position: int = 0
    base: float = 10000.0
    scaling: Scaling = "none"
    scaling_parameters: str = ""
    sections: str = "none"
    data: Data = "normal"
    context: Context = "plain"
    calls: Calls = "once"


AXES: tuple[str, ...] = Case.__struct_fields__
_DEFAULTS = msgspec.structs.asdict(Case())


def changed_axes(case: Case) -> dict[str, Any]:
    return {axis: value for axis, value in all_axes(case).items() if value != _DEFAULTS[axis]}


def all_axes(case: Case) -> dict[str, Any]:
    return msgspec.structs.asdict(case)


def digest(case: Case) -> str:
    return hashlib.sha256(json.dumps(changed_axes(case), sort_keys=True).encode()).hexdigest()[:10]


def case_id(case: Case) -> str:
    keys = f"k{case.k_heads}" if case.k_heads else ""
    span = f"r{case.rotary_dim}" if is_partial(case) else ""
    shape = f"b{case.batch}s{case.seq}h{case.heads}{keys}d{case.head_dim}{span}"
    return f"{SHORT_DTYPES[case.dtype]}-{shape}-{case.pairing}-{case.source}-{digest(case)}"


def case_text(case: Case) -> str:
    """The whole case in the words that `--case` reads."""
    shown = {axis: getattr(case, axis) for axis in ("dtype", "batch", "seq", "heads", "head_dim", "source")}
    axes = shown | changed_axes(case) | {"rotary_dim": case.rotary_dim, "output_pairing": case.output_pairing}
    if not is_partial(case):
        del axes["rotary_dim"]
    if case.output_pairing == case.pairing:
        del axes["output_pairing"]
    words = (f"{axis}={str(v).lower() if isinstance(v, bool) else v}" for axis, v in axes.items())
    return " ".join(words)


def is_partial(case: Case) -> bool:
    return case.rotary_dim != case.head_dim


def is_sparse(case: Case) -> bool:
    return case.layout.startswith("sparse")


def element_count(case: Case) -> int:
    return case.batch * case.seq * (case.heads + case.k_heads) * case.head_dim


def table_dtype(case: Case) -> str:
    return case.dtype if case.table_dtype == "same" else case.table_dtype
