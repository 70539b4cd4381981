"""The axes, options and parameters of the cast to fp8."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from rope_bench._stages.rotation.spec import RotationAxes
from rope_bench._stages.spec import TABULATED, Changes, Impossible, Spec


class Fp8Axes(RotationAxes, frozen=True, kw_only=True):
    fp8: Annotated[Literal["none", "kv", "qkv", "qk", "q", "k", "v", "qv"], TABULATED] = "none"
    scale: Literal["divide", "multiply"] = "divide"
    fp8_range: Literal["middle", "saturating", "subnormal", "unit"] = "middle"
    kv_scales: Literal["apart", "shared"] = "apart"


@dataclass(frozen=True, kw_only=True)
class Fp8Options:
    scale: Literal["divide", "multiply"] = "divide"


class Fp8Spec(Spec):
    name = "fp8"
    axes = Fp8Axes
    causes = ("scale",)
    parameters = (("q_scale",), ("k_scale", "v_scale"))
    casts_to = "fp8"

    def fit(self, axes: dict[str, Any]) -> None:
        fp8 = axes["fp8"]
        if axes["data"] not in ("normal", "asymmetric"):
            raise Impossible(f"fp8 has its own range of inputs, which {axes['data']} data would leave")
        if any(name not in axes["store"] and (name == "v" or axes["inplace"]) for name in fp8):
            raise Impossible(f"fp8 = {fp8} needs a cache or a new tensor for each of those results")
        if axes["cache_layout"] in ("k-then-v", "v-then-k") and ("k" in fp8) != ("v" in fp8):
            raise Impossible("a shared row holds k and v in one dtype")
        if "kv" not in fp8:
            axes["kv_scales"] = "apart"

    def takes(self, names: Collection[str], options: Any) -> dict[str, tuple[object, ...]]:
        scaled = [name for name in "qkv" if f"{name}_scale" in names]
        if "v" in scaled and "v_cache" not in names:
            raise ValueError("v_scale goes with v_cache")
        if options.inplace is True and any(f"{name}_cache" not in names for name in scaled):
            raise ValueError("an fp8 result cannot be left in place: return it, or store it in a cache")
        return {"fp8": ("".join(scaled),), "scale": (options.scale,)}

    def redeclared(
        self, options: Fp8Options, causes: set[str], failing: Sequence[Fp8Axes]
    ) -> Iterator[list[Changes]]:
        if "scale" in causes:
            yield [{"scale": "multiply" if options.scale == "divide" else "divide"}]

    def has_weights(self, axes: Mapping[str, Any]) -> bool:
        return True
