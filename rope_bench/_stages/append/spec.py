"""The axes, options and parameters of an append."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from rope_bench._stages.rotation.spec import RotationAxes
from rope_bench._stages.spec import TABULATED, Axis, Changes, Impossible, Spec
from rope_bench._stages.store.spec import CacheLayout, Page, SparePages, VDim

_Unmasked = Literal["own", "one-row"]
_Holds = Literal["rotated", "unrotated"]
# Kinds of positions that become lengths which differ by row. With "sequence", every length is 0.
_AS_LENGTHS = ("offset", "scattered", "shared", "upper", "boundary")
_BY_POSITION = ("position-table", "angles")
_NOT_IN_AN_APPEND = ("slots", "q_scale", "k_scale", "v_scale", "q_scales", "k_scales", "v_scales")
_WORK_OF_A_HEAD = 2**10  # a plain kernel may loop over tokens and heads
_STEPS_OF_A_LOOP = 36


class AppendAxes(RotationAxes, frozen=True, kw_only=True):
    # With "nothing", the queries are the caches' last tokens.
    append: Annotated[Literal["none", "kv", "nothing"], TABULATED] = "none"
    v_dim: VDim = 0
    page: Page = 16
    spare_pages: SparePages = 2
    cache_layout: CacheLayout = "dense"
    paged: Annotated[bool, Axis(feature="block-table", words="the caches are paged", drawn=True)] = False
    spare_places: Annotated[int, Meta(ge=0, le=2**24), Axis(words="spare_places is not 3")] = 3
    history: Annotated[Literal["pairs", "normal", "large"], Axis(drawn=True)] = "pairs"
    causal: Annotated[bool, Axis(words="there is no mask", drawn=True)] = True
    unmasked_queries: Annotated[_Unmasked, Axis(feature="one-row-queries")] = "own"
    cache_holds: Annotated[_Holds, Axis(feature="unrotated-cache")] = "rotated"


@dataclass(frozen=True, kw_only=True)
class AppendOptions:
    unmasked_queries: _Unmasked = "own"
    cache_holds: _Holds = "rotated"


def longest(case: AppendAxes) -> int:
    """The tokens of the longest row, with the new ones."""
    return case.max_position + 1 if case.max_position else case.seq


def capacity(case: AppendAxes) -> int:
    places = longest(case) + case.spare_places
    return -(-places // case.page) * case.page if case.paged else places


def cache_pages(case: AppendAxes) -> tuple[int, int]:
    """A cache's first two sizes. One that is not paged has a single page for each row."""
    if case.paged:
        return case.batch * capacity(case) // case.page + case.spare_pages, case.page
    return case.batch, capacity(case)


def launches(case: AppendAxes) -> int:
    """How many times over a case costs what one call does."""
    return _STEPS_OF_A_LOOP if case.calls == "decoding" else 1


class AppendSpec(Spec):
    name = "append"
    axes = AppendAxes
    causes = ("cache",)
    parameters = (("cache_seqlens",), ("block_table",), ("causal",))
    shares = ("v", "k_cache", "v_cache")
    places = ("cache_seqlens",)

    def fit(self, axes: dict[str, Any]) -> None:
        if reason := next(self._clashes(axes), None):
            raise Impossible(reason)
        if axes["positions"] != "sequence":
            axes["positions"] = "offset"
            axes["max_position"] = max(axes["max_position"], axes["seq"] - 1 + axes["batch"])
        if axes["v_dim"] == axes["head_dim"] or axes["packed_v"]:
            axes["v_dim"] = 0
        if not axes["paged"]:
            axes |= {"page": 16, "spare_pages": 2}
        if axes["source"] == "position-table":
            # As in flash-attention, the tables have a row for each place of a cache.
            unused = axes["spare_places"] + (axes["page"] - 1 if axes["paged"] else 0)
            # With a few more, a position that is too far gives a wrong value, which can be measured.
            further = axes["seq"] if axes["spare_places"] else 0
            axes["spare_rows"] = max(axes["spare_rows"], unused, further)

    def _clashes(self, axes: dict[str, Any]) -> Iterator[str]:
        if axes["store"] != "none" or axes["fp8"] != "none":
            yield "an append goes with no store by slots, and no fp8"
        if not (axes["batch"] and axes["seq"] and axes["heads"] and axes["k_heads"]):
            yield "an append needs tokens, heads and key heads"
        if axes["source"] in ("table", "one-row") or axes["sections"] != "none":
            yield "in an append, the caches' lengths give each token its one position"
        if axes["positions"] not in ("sequence", *_AS_LENGTHS):
            yield f"no lengths of caches give {axes['positions']} positions"
        turns_again = axes["source"] in _BY_POSITION and axes["norm_place"] != "after"
        if axes["cache_holds"] == "unrotated" and not turns_again:
            yield "unrotated keys need factors by position, and can have no norm after the rotation"

    def takes(self, names: Collection[str], options: AppendOptions) -> dict[str, tuple[object, ...]]:
        if not all(name in names for name in ("cache_seqlens", "k_cache", "v_cache")):
            raise ValueError("an append or attention takes cache_seqlens, k_cache and v_cache")
        if ("k" in names) != ("v" in names):
            raise ValueError("an append takes both k and v, or neither")
        if other := [n for n in names if n in _NOT_IN_AN_APPEND]:
            raise ValueError(f"{other[0]} does not go with cache_seqlens: an append has no slots and no fp8")
        axes: dict[str, tuple[object, ...]] = {
            "append": ("kv" if "k" in names or "qkv" in names else "nothing",),
            "positions": ("offset", "sequence", *_AS_LENGTHS[1:]),
            "paged": ("block_table" in names,),
            "causal": (True, False) if "causal" in names else (True,),
            "unmasked_queries": (options.unmasked_queries,),
            "cache_holds": (options.cache_holds,),
        }
        return axes | ({"v_dim": (0,)} if "qkv" in names else {})

    def redeclared(
        self, options: Any, causes: set[str], failing: Sequence[AppendAxes]
    ) -> Iterator[list[Changes]]:
        if any(not case.causal for case in failing):
            yield [{"unmasked_queries": "one-row" if options.unmasked_queries == "own" else "own"}]
        if "cache" in causes:
            yield [{"cache_holds": "unrotated" if options.cache_holds == "rotated" else "rotated"}]
        if "unwritten" in causes and options.inplace is True:
            yield [{"inplace": False}, {"inplace": "may"}]
        if not options.attends:
            yield [{"attends": True}]

    def v_width(self, case: AppendAxes) -> int:
        return (case.v_dim or case.head_dim) if case.append == "kv" else 0

    def elements(self, case: AppendAxes) -> int:
        pages, page = cache_pages(case)
        return pages * page * case.k_heads * max(case.head_dim, case.v_dim)

    def work(self, case: AppendAxes) -> int:
        return launches(case) * (
            2 * self.elements(case) + case.batch * case.seq * case.heads * _WORK_OF_A_HEAD
        )
