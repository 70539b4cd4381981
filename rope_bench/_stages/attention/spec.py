"""The axes, option and parameter of attention."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from rope_bench._stages.append.spec import AppendAxes, launches, longest
from rope_bench._stages.spec import TABULATED, Axis, Changes, Impossible, Spec

SCALES = {"usual": 1.0, "smaller": 0.6, "larger": 1.5}  # of 1 ÷ √head_dim


class AttentionAxes(AppendAxes, frozen=True, kw_only=True):
    attention: Annotated[Literal["none", "softmax"], TABULATED] = "none"
    score_scale: Annotated[Literal["usual", "smaller", "larger"], Axis(drawn=True)] = "usual"


@dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    attends: bool = False


def showing_length(head_dim: int) -> int:
    """How long a history of "pairs" must be to show every channel of q."""
    return 4 * head_dim // 3 + 1


class AttentionSpec(Spec):
    name = "attention"
    axes = AttentionAxes
    causes = ("attention",)
    parameters = (("softmax_scale",),)
    like_a_copy = False

    def is_declared(self, options: AttentionOptions) -> bool:
        return options.attends

    def fit(self, axes: dict[str, Any]) -> None:
        if axes["append"] == "none":
            raise Impossible("attention needs the caches of an append")
        if axes["heads"] % axes["k_heads"]:
            raise Impossible("in attention, each key head serves equally many heads of q")
        if axes["data"] != "normal":
            raise Impossible(f"attention has its own range of inputs, which {axes['data']} data would leave")
        if axes["context"] == "autocast" and axes["dtype"] not in ("float16", "bfloat16"):
            raise Impossible("under autocast, attention works in 16 bits")
        if axes["history"] == "pairs" and axes["positions"] != "sequence":
            axes["max_position"] = max(
                axes["max_position"], showing_length(axes["head_dim"]) + axes["seq"] - 1
            )

    def takes(self, names: Collection[str], options: AttentionOptions) -> dict[str, tuple[object, ...]]:
        if not options.attends:
            raise ValueError("softmax_scale goes with @rope_bench.kernel(attends=True)")
        if "cache_seqlens" not in names:
            raise ValueError("with attends=True, it takes cache_seqlens, k_cache and v_cache")
        return {
            "attention": ("softmax",),
            "history": ("pairs", "pairs", "pairs", "normal", "normal", "large"),
            "score_scale": tuple(SCALES) if "softmax_scale" in names else ("usual",),
        }

    def redeclared(
        self, options: Any, causes: set[str], failing: Sequence[AttentionAxes]
    ) -> Iterator[list[Changes]]:
        # A flash-style kernel may keep q or its probabilities in 16 bits, whatever it is given.
        if causes == {"arithmetic-precision"}:
            narrower = (("float16", "bfloat16"), ("bfloat16",), ("float16",))
            yield [{"dtypes": dtypes} for dtypes in narrower if set(dtypes) < set(options.dtypes)]

    def elements(self, case: AttentionAxes) -> int:
        """Of the scores."""
        return case.batch * case.seq * case.heads * longest(case)

    def work(self, case: AttentionAxes) -> int:
        return launches(case) * self.elements(case)
