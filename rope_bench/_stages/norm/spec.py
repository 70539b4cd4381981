"""The norm's axes, options and parameters."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, get_args

from msgspec import Meta

from rope_bench._stages.rotation.spec import RotationAxes
from rope_bench._stages.spec import TABULATED, Axis, Changes, Impossible, Spec
from rope_reference._bound import NormRounding

_WIDEST_TOKEN = 2**18  # a piece holds whole tokens
_Offset = Annotated[float, Meta(ge=-16, le=16)]


class NormAxes(RotationAxes, frozen=True, kw_only=True):
    norm: Annotated[Literal["none", "head", "token"], TABULATED] = "none"
    weights: Annotated[Literal["random", "none", "ones"], Axis(plainest="ones")] = "random"
    norm_offset: _Offset = 0.0
    eps: Annotated[float, Meta(ge=1e-20, le=1), Axis(words="eps is not 1e-6")] = 1e-6
    head_sizes: Annotated[Literal["wide", "even"], Axis(plainest="even")] = "wide"


@dataclass(frozen=True, kw_only=True)
class NormTerms:
    norm_rounding: NormRounding = "once"


@dataclass(frozen=True, kw_only=True)
class NormOptions:
    norm: Literal["head", "token"] = "head"
    norm_offset: _Offset = 0.0


class NormSpec(Spec):
    name = "norm"
    axes = NormAxes
    causes = ("norm",)
    parameters = (("q_weight", "k_weight", "eps"),)
    precision: ClassVar = {"norm_rounding": get_args(NormRounding)}

    def fit(self, axes: dict[str, Any]) -> None:
        if axes["data"] not in ("normal", "asymmetric"):
            raise Impossible(f"a norm has its own range of inputs, which {axes['data']} data would leave")
        if axes["norm"] == "token" and max(axes["heads"], axes["k_heads"]) * axes["head_dim"] > _WIDEST_TOKEN:
            raise Impossible(f"a norm over a token takes up to {_WIDEST_TOKEN:,} channels")
        if axes["weights"] == "none":
            axes["norm_offset"] = 0.0

    def takes(self, names: Collection[str], options: NormOptions) -> dict[str, tuple[object, ...]]:
        weighted = "q_weight" in names
        if "eps" not in names or weighted != ("k_weight" in names):
            raise ValueError("a norm takes eps, alone or with both q_weight and k_weight")
        return {
            "norm": (options.norm,),
            "weights": ("random", "ones") if weighted else ("none",),
            "norm_offset": (options.norm_offset if weighted else 0.0,),
        }

    def redeclared(
        self, options: NormOptions, causes: set[str], failing: Sequence[NormAxes]
    ) -> Iterator[list[Changes]]:
        if "norm" in causes:
            other = "token" if options.norm == "head" else "head"
            yield [{"norm_offset": 1 - options.norm_offset}, {"norm": other}]

    def has_weights(self, axes: Mapping[str, Any]) -> bool:
        return bool(axes["weights"] != "none")
