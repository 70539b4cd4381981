"""The axes, options and parameters of the cast to fp8."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from rope_bench._stages.rotation.spec import RotationAxes
from rope_bench._stages.spec import TABULATED, Axis, Changes, Impossible, Spec
from rope_reference._arguments import WIDEST_HEAD

_Results = Literal["none", "kv", "qkv", "qk", "q", "k", "v", "qv"]
_Scale = Literal["divide", "multiply"]
_Floor = Annotated[float, Meta(ge=1e-30, le=1e4)]
_Rounding = Literal["none", "power-of-two"]
USUAL_FLOORS = (1e-4, 1e-6, 1e-8, 1e-10, 1e-12)
_USUAL_GROUPS = (None, 16, 32, 64, 128)
_OF_GIVEN_SCALES = {"scale": "divide", "fp8_range": "middle", "kv_scales": "apart"}
_OF_COMPUTED_SCALES = {"group": 0, "scale_floor": 1e-10, "scale_rounding": "none"}


class Fp8Axes(RotationAxes, frozen=True, kw_only=True):
    fp8: Annotated[_Results, TABULATED] = "none"
    scale: _Scale = "divide"
    fp8_range: Literal["middle", "saturating", "subnormal", "unit", "unit-q", "unit-k", "unit-v"] = "middle"
    kv_scales: Literal["apart", "shared"] = "apart"
    computed_scales: Annotated[_Results, Axis(feature="computed-scales", tabulated=True)] = "none"
    group: Annotated[int, Meta(ge=0, le=WIDEST_HEAD), Axis(words="a head has several groups")] = 0
    scale_floor: Annotated[_Floor, Axis(words="scale_floor is not 1e-10")] = 1e-10
    scale_rounding: _Rounding = "none"


@dataclass(frozen=True, kw_only=True)
class Fp8Options:
    scale: _Scale = "divide"
    group: Annotated[int, Meta(ge=1, le=WIDEST_HEAD)] | None = None
    scale_floor: _Floor = 1e-10
    scale_rounding: _Rounding = "none"


def _among(results: str, chosen: str) -> str:
    return "".join(name for name in "qkv" if name in results and name in chosen)


def alone_at_1(fp8_range: str) -> str:
    """The one result whose scale is 1 while the others' are not, if there is one."""
    return fp8_range.partition("unit-")[2]


class Fp8Spec(Spec):
    name = "fp8"
    axes = Fp8Axes
    causes = ("scale",)
    parameters = (("q_scale",), ("k_scale", "v_scale"), ("q_scales",), ("k_scales", "v_scales"))
    casts_to = "fp8"

    def fit(self, axes: dict[str, Any]) -> None:
        fp8 = axes["fp8"]
        if axes["data"] not in ("normal", "asymmetric"):
            raise Impossible(f"fp8 has its own range of inputs, which {axes['data']} data would leave")
        if any(name not in axes["store"] and (name == "v" or axes["inplace"]) for name in fp8):
            raise Impossible(f"fp8 = {fp8} needs a cache or a new tensor for each of those results")
        if axes["cache_layout"] in ("k-then-v", "v-then-k") and ("k" in fp8) != ("v" in fp8):
            raise Impossible("a shared row holds k and v in one dtype")
        computed = _among(fp8, axes["computed_scales"])
        axes["computed_scales"] = computed or "none"
        if not computed:
            axes |= _OF_COMPUTED_SCALES
        if computed == fp8:
            axes |= _OF_GIVEN_SCALES
        if "kv" not in fp8 or _among("kv", computed):
            axes["kv_scales"] = "apart"
        if (unit := alone_at_1(axes["fp8_range"])) and (unit not in fp8 or unit in computed):
            raise Impossible(f"{unit} is given no scale that could be 1")
        if unit in ("k", "v") and axes["kv_scales"] == "shared":
            axes["fp8_range"] = "unit"
        widths = {axes["v_dim"] if name == "v" and axes["v_dim"] else axes["head_dim"] for name in computed}
        if axes["group"] and any(width % axes["group"] for width in widths):
            raise Impossible(f"group {axes['group']} does not divide a head of {max(widths)} channels")

    def takes(self, names: Collection[str], options: Any) -> dict[str, tuple[object, ...]]:
        given, computed = (
            "".join(n for n in "qkv" if f"{n}_{kind}" in names) for kind in ("scale", "scales")
        )
        if both := _among(given, computed):
            raise ValueError(f"{both[0]} takes a scale, or fills its scales, but not both")
        cast = _among(given + computed, "qkv")
        if "v" in cast and "v_cache" not in names:
            raise ValueError(f"{'v_scale' if 'v' in given else 'v_scales'} goes with v_cache")
        if options.inplace is True and any(f"{name}_cache" not in names for name in cast):
            raise ValueError("an fp8 result cannot be left in place: return it, or store it in a cache")
        if computed and options.arrays == "jax":
            raise ValueError("a JAX array cannot be written, so it cannot be given scales to fill")
        axes: dict[str, Any] = {"fp8": cast, "computed_scales": computed or "none"}
        axes["scale"] = options.scale if given else "divide"
        if computed:
            axes |= {name: getattr(options, name) or default for name, default in _OF_COMPUTED_SCALES.items()}
        return {axis: (value,) for axis, value in axes.items()}

    def redeclared(
        self, options: Fp8Options, causes: set[str], failing: Sequence[Fp8Axes]
    ) -> Iterator[list[Changes]]:
        if causes & {"scale", "raised"} and any(case.computed_scales != "none" for case in failing):
            yield [{"group": group} for group in _USUAL_GROUPS if group != options.group]
        if "scale" not in causes:
            return
        if any(case.computed_scales != case.fp8 for case in failing):
            yield [{"scale": "multiply" if options.scale == "divide" else "divide"}]
        if any(case.computed_scales != "none" for case in failing):
            yield [{"scale_rounding": "power-of-two" if options.scale_rounding == "none" else "none"}]
            yield [{"scale_floor": floor} for floor in USUAL_FLOORS if floor != options.scale_floor]

    def has_weights(self, axes: Mapping[str, Any]) -> bool:
        return bool(_among(axes["fp8"], axes["computed_scales"]) != axes["fp8"])
