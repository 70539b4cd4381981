"""One test of a kernel: a small value that determines its inputs. Its attributes are the axes.

The id hashes the attributes that differ from their defaults. So a default must never change, and a new axis
leaves old ids as they are.
"""

import hashlib
import json
from dataclasses import replace
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from rope_bench._stages.spec import Axis, Spec
from rope_bench._stages.specs import OPTIONAL, ROTATION, SPECS
from rope_bench._stages.specs import Case as Case
from rope_bench._wording import axis_setting

# The layouts of q and of k, where they differ.
MIXED_LAYOUTS = {
    "q-dense": ("contiguous", "packed-qkv"),
    "k-dense": ("packed-qkv", "contiguous"),
    "q-heads-first": ("heads-first", "contiguous"),
    "k-heads-first": ("contiguous", "heads-first"),
}
FREEZING = ("frozen-weights", "one-gradient")  # the contexts in which only some inputs require grad
PROMPTS = ("image", "left-padded", "tree", "repeat")
RAGGED = ("ragged", "ragged-offset")
COUNTED = ("sequence", "packed", "image", "left-padded", "ragged")  # the positions that stay below seq
STRIDED_POSITIONS = ("sliced-positions", "transposed-positions", "expanded-positions")
# For each kind of `arguments`, the assumption of a kernel that fails only with it.
ASSUMPTIONS = {
    "table-halves": "dense-tables",
    "rewritten-tables": "constant-tables",
    **dict.fromkeys(STRIDED_POSITIONS, "dense-positions"),
    "rewritten-weights": "constant-weights",
    "cast": "never-cast",
    "default-dtype": "never-cast",
    "old-config": "one-spelling",
    "mixed-config": "one-spelling",
}
SPELLINGS = {"old-config": "old", "mixed-config": "mixed"}  # of a config, beside the new one
CASTS = ("cast", "default-dtype")  # the ways in which a module gets the dtype of its model
BY_A_MODEL = (*CASTS, *SPELLINGS)  # the `arguments` that only a module or a reader of configs can be given
# The axes that say which RoPE a case has, apart from its pairing and direction.
ROPE_AXES = ("head_dim", "rotary_dim", "rotary_start", "base", "scaling", "scaling_parameters")
CONSTANT_POSITIONS = "constant-positions"  # the assumption of a Backend that reads them only in `prepare`
BY_LENGTH = ("dynamic", "longrope")  # the scalings whose frequencies depend on the largest position
GIVEN_FREQUENCIES = ("per-axis", "factors")  # the scalings that no config.json can state
INDEXED_TABLES = ("table", "one-row")  # the sources whose row depends on no position
ROW_TABLES = (*INDEXED_TABLES, "position-table")  # the sources that are [rows, pairs]
ITEM_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
SHORT_DTYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
_DEFAULTS = msgspec.structs.asdict(Case())


def _axes() -> dict[str, Axis]:
    axes: dict[str, Axis] = {}
    for spec in (ROTATION, *OPTIONAL):
        stage, plain = "" if spec is ROTATION else spec.name, get_type_hints(spec.axes)
        for name, hint in get_type_hints(spec.axes, include_extras=True).items():
            axis = next((extra for extra in get_args(hint) if isinstance(extra, Axis)), Axis())
            listed = get_args(plain[name]) if get_origin(plain[name]) is Literal else ()
            choices = (False, True) if plain[name] is bool else listed
            axis = replace(axis, stage=stage, feature=axis.feature or stage)
            axes.setdefault(name, replace(axis, type=hint, default=_DEFAULTS[name], choices=choices))
    return axes


AXES = _axes()
OPT_IN_AXES = {name: axis for name, axis in AXES.items() if axis.feature}
FEATURES = tuple(dict.fromkeys(axis.feature for axis in OPT_IN_AXES.values()))


def stages_of(case: Case) -> list[Spec]:
    """In the order of the forward pass."""
    chain: list[Spec] = [spec for spec in SPECS if spec is ROTATION or getattr(case, spec.name) != "none"]
    for spec in list(chain):
        if ahead := spec.moves_behind(case):
            chain.remove(spec)
            chain.insert([other.name for other in chain].index(ahead) + 1, spec)
    return chain


def changed_axes(case: Case) -> dict[str, Any]:
    return {axis: value for axis, value in all_axes(case).items() if value != _DEFAULTS[axis]}


def all_axes(case: Case) -> dict[str, Any]:
    return msgspec.structs.asdict(case)


def digest(case: Case) -> str:
    return hashlib.sha256(json.dumps(changed_axes(case), sort_keys=True).encode()).hexdigest()[:10]


def case_id(case: Case) -> str:
    keys = f"k{case.k_heads}" if case.k_heads else ""
    span = f"r{case.rotary_dim}" if case.partial else ""
    shape = f"b{case.batch}s{case.seq}h{case.heads}{keys}d{case.head_dim}{span}"
    chain = "".join(f"-{spec.name}" for spec in stages_of(case) if spec is not ROTATION)
    return f"{SHORT_DTYPES[case.dtype]}-{shape}-{case.pairing}-{case.source}{chain}-{digest(case)}"


def case_text(case: Case) -> str:
    """The whole case in the words that `--case` reads."""
    shown = {axis: getattr(case, axis) for axis in ("dtype", "batch", "seq", "heads", "head_dim", "source")}
    axes = shown | changed_axes(case) | {"rotary_dim": case.rotary_dim, "output_pairing": case.output_pairing}
    if not case.partial:
        del axes["rotary_dim"]
    if case.output_pairing == case.pairing:
        del axes["output_pairing"]
    return " ".join(axis_setting(axis, value) for axis, value in axes.items())


def is_sparse(case: Case) -> bool:
    """Whether some tensor has vast gaps, so that its offsets pass 2^31."""
    return any(getattr(case, axis).startswith("sparse") for axis in AXES if axis.endswith("layout"))


def element_count(case: Case) -> int:
    return case.batch * case.seq * (case.heads + case.k_heads) * case.head_dim


def stage_elements(case: Case) -> int:
    """Of the largest operand that a stage adds, such as a cache, gaps aside."""
    return max(spec.elements(case) for spec in stages_of(case))


def stage_work(case: Case) -> int:
    return sum(spec.work(case) for spec in OPTIONAL if getattr(case, spec.name) != "none")


def table_dtype(case: Case) -> str:
    return case.dtype if case.table_dtype == "same" else case.table_dtype
