"""The norm's axes, options and parameters."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, get_args

from msgspec import Meta

from rope_bench._stages.rotation.spec import RotationAxes
from rope_bench._stages.spec import TABULATED, Axis, Changes, Impossible, Spec
from rope_reference._bound import NormRounding

_WIDEST_TOKEN = 2**18  # a piece holds whole tokens
_GRADIENTS = (("q_weight_grad", "k_weight_grad"), ("q_bias_grad", "k_bias_grad"))
_Offset = Annotated[float, Meta(ge=-16, le=16)]
_Place = Literal["before", "after"]
_WeightDtype = Literal["same", "float32"]


class NormAxes(RotationAxes, frozen=True, kw_only=True):
    norm: Annotated[Literal["none", "head", "token"], TABULATED] = "none"
    weights: Annotated[Literal["random", "none", "ones", "some-zeros"], Axis(plainest="ones")] = "random"
    norm_offset: _Offset = 0.0
    eps: Annotated[float, Meta(ge=1e-20, le=1), Axis(words="eps is not 1e-6")] = 1e-6
    head_sizes: Annotated[Literal["wide", "even"], Axis(plainest="even")] = "wide"
    centred: Annotated[bool, Axis(feature="centred-norm", words="the norm is centred")] = False
    biases: Annotated[bool, Axis(feature="biases", words="the norm has biases")] = False
    norm_place: Annotated[_Place, Axis(feature="norm-after")] = "before"
    weight_dtype: Annotated[_WeightDtype, Axis(feature="float32-weights")] = "same"
    # It follows from `backward`. Such a job has more inputs and results, so a backend must accept it.
    norm_backward: Annotated[bool, Axis(feature="norm-backward")] = False


@dataclass(frozen=True, kw_only=True)
class NormTerms:
    norm_rounding: NormRounding = "once"


@dataclass(frozen=True, kw_only=True)
class NormOptions:
    norm: Literal["head", "token"] = "head"
    norm_offset: _Offset = 0.0
    centred: bool = False
    norm_place: _Place = "before"
    weight_dtype: _WeightDtype = "same"


class NormSpec(Spec):
    name = "norm"
    axes = NormAxes
    causes = ("norm",)
    parameters = (("q_weight", "k_weight", "eps"), ("q_bias", "k_bias"), *_GRADIENTS)
    precision: ClassVar = {"norm_rounding": get_args(NormRounding)}
    differentiable = True

    def fit(self, axes: dict[str, Any]) -> None:
        axes["norm_backward"] = axes["backward"]
        # Terms of one sign would take a weight's gradient past the range of float16.
        if axes["data"] not in (("normal",) if axes["backward"] else ("normal", "asymmetric")):
            raise Impossible(f"a norm has its own range of inputs, which {axes['data']} data would leave")
        if axes["norm"] == "token" and max(axes["heads"], axes["k_heads"]) * axes["head_dim"] > _WIDEST_TOKEN:
            raise Impossible(f"a norm over a token takes up to {_WIDEST_TOKEN:,} channels")
        if axes["weights"] == "none":
            axes["norm_offset"] = 0.0
        if not self.has_weights(axes):
            axes["weight_dtype"] = "same"

    def moves_behind(self, case: NormAxes) -> str:
        return "rotation" if case.norm_place == "after" else ""

    def takes(self, names: Collection[str], options: NormOptions) -> dict[str, tuple[object, ...]]:
        weighted, biased = "q_weight" in names, "q_bias" in names
        if "eps" not in names or weighted != ("k_weight" in names):
            raise ValueError("a norm takes eps, alone or with both q_weight and k_weight")
        if biased != ("k_bias" in names):
            raise ValueError("a norm takes both q_bias and k_bias, or neither")
        for name in (name for pair in _GRADIENTS for name in pair):
            if (name in names) != ("q_input" in names and name.removesuffix("_grad") in names):
                raise ValueError(
                    f"{name} goes with q_input and {name.removesuffix('_grad')}, and they with it"
                )
        return {
            "norm_backward": (False, True),
            "centred": (options.centred,),
            "biases": (biased,),
            "norm_place": (options.norm_place,),
            "weight_dtype": (options.weight_dtype if weighted or biased else "same",),
            "norm": (options.norm,),
            "weights": ("random", "ones", "some-zeros") if weighted else ("none",),
            "norm_offset": (options.norm_offset if weighted else 0.0,),
        }

    def redeclared(
        self, options: NormOptions, causes: set[str], failing: Sequence[NormAxes]
    ) -> Iterator[list[Changes]]:
        if "raised" in causes and options.weight_dtype == "same":
            yield [{"weight_dtype": "float32"}]
        if "norm" in causes:
            yield [
                {"norm_offset": 1 - options.norm_offset},
                {"norm": "token" if options.norm == "head" else "head"},
                {"centred": not options.centred},
                {"norm_place": "after" if options.norm_place == "before" else "before"},
            ]

    def has_weights(self, axes: Mapping[str, Any]) -> bool:
        return bool(axes["weights"] != "none" or axes["biases"])
