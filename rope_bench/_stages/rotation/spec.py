"""The axes that every case has, and the precision of the rotation. docs/suites.md describes each axis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, TypeAlias, get_args

import msgspec
from msgspec import Meta

from rope_bench._stages.spec import TABULATED, Axis, Count, Spec
from rope_reference._arguments import WIDEST_HEAD
from rope_reference._bound import Angles, Arithmetic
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
    "q-dense",
    "k-dense",
    "q-heads-first",
    "k-heads-first",
    "seq-first",
    "seq-slice",
]
Source: TypeAlias = Literal[
    "table", "position-table", "batch-table", "angles", "one-row", "head-table", "full-table"
]
Positions: TypeAlias = Literal[
    "sequence",
    "scattered",
    "offset",
    "shared",
    "packed",
    "boundary",
    "negative",
    "upper",
    "image",
    "left-padded",
    "tree",
    "repeat",
    "ragged",
    "ragged-offset",
]
Scaling: TypeAlias = Literal[
    "none", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional", "axial", "per-axis", "factors"
]
Data: TypeAlias = Literal["normal", "asymmetric", "tiny", "huge", "cancelling", "nonfinite"]
Context: TypeAlias = Literal[
    "plain",
    "no-grad",
    "inference",
    "autocast",
    "tf32",
    "busy-stream",
    "autograd",
    "frozen-weights",
    "one-gradient",
]
Calls: TypeAlias = Literal[
    "once",
    "longer",
    "shorter",
    "other-base",
    "other-positions",
    "other-dtype",
    "other-width",
    "other-request",
    "same-config",
    "overtaken",
    "inference",
    "decoding",
]
Arguments: TypeAlias = Literal[
    "plain",
    "table-halves",
    "rewritten-tables",
    "sliced-positions",
    "transposed-positions",
    "expanded-positions",
    "rewritten-weights",
    "cast",
    "default-dtype",
    "old-config",
    "mixed-config",
]

_DTYPE_NAMES = {
    **dict.fromkeys(("f16", "fp16", "half"), "float16"),
    **dict.fromkeys(("f32", "fp32", "float"), "float32"),
    **dict.fromkeys(("f64", "fp64", "double"), "float64"),
    "bf16": "bfloat16",
}
_PAIRING_NAMES = {"interleaved": "adjacent", "neox": "half"}


class RotationAxes(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True, gc=False):
    dtype: Annotated[Dtype, Axis(aliases=_DTYPE_NAMES)] = "float32"
    batch: Count = 2
    seq: Count = 7
    heads: Count = 4
    k_heads: Count = 0
    head_dim: Annotated[int, Meta(ge=2, le=WIDEST_HEAD)] = 32
    rotary_dim: int = 32
    rotary_start: int = 0
    pairing: Annotated[Pairing, Axis(aliases=_PAIRING_NAMES, tabulated=True)] = "half"
    output_pairing: Annotated[Pairing, Axis(aliases=_PAIRING_NAMES)] = "half"
    conjugate: bool = False
    backward: bool = False
    inplace: bool = False
    layout: Annotated[Layout, TABULATED] = "contiguous"
    out_layout: Literal["same", "contiguous"] = "same"
    source: Annotated[Source, TABULATED] = "table"
    table_dtype: Annotated[Literal["same", "float32"], Axis(aliases=_DTYPE_NAMES)] = "same"
    spare_rows: Count = 0
    positions: Annotated[Positions, TABULATED] = "sequence"
    max_position: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 0
    base: Annotated[float, Meta(gt=1, le=1e30)] = 10000.0
    scaling: Annotated[Scaling, Axis(aliases={"default": "none"}, tabulated=True)] = "none"
    scaling_parameters: str = ""
    sections: str = "none"
    data: Annotated[Data, TABULATED] = "normal"
    context: Annotated[Context, TABULATED] = "plain"
    calls: Annotated[Calls, TABULATED] = "once"
    arguments: Annotated[Arguments, TABULATED] = "plain"
    omitted: str = ""
    threads: Annotated[int, Meta(ge=0, le=256)] = 0
    tuning: Annotated[int, Meta(ge=0, le=2**20)] = 0
    position_dtype: Annotated[Literal["int64", "int32"], Axis(feature="int32-positions")] = "int64"
    table_of: Annotated[Literal["factors", "angles"], Axis(feature="angle-tables")] = "factors"
    packed_v: Annotated[bool, Axis(feature="packed-v")] = False

    @property
    def partial(self) -> bool:
        """Whether only part of the head rotates."""
        return self.rotary_dim != self.head_dim


@dataclass(frozen=True, kw_only=True)
class RotationTerms:
    arithmetic: Arithmetic = "wide"
    angles: Angles = "float32"


class RotationSpec(Spec):
    name = "rotation"
    axes = RotationAxes
    causes = ("pairing", "direction", "position", "frequency", "magnitude", "axis", "span", "angle-precision")
    precision: ClassVar = {"arithmetic": get_args(Arithmetic), "angles": get_args(Angles)}
    differentiable = True

    def ladders(self, case: RotationAxes) -> Mapping[str, tuple[str, ...]]:
        matters = {
            "arithmetic": case.dtype in ("float16", "bfloat16"),
            "angles": "angles" in (case.source, case.table_of),
        }
        return {term: values for term, values in self.precision.items() if matters[term]}
