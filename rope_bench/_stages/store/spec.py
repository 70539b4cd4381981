"""The store's axes, options and parameters."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta

from rope_bench._stages.rotation.spec import RotationAxes
from rope_bench._stages.spec import TABULATED, Axis, Changes, Impossible, Spec
from rope_reference._arguments import WIDEST_HEAD

_Layout: TypeAlias = Literal[
    "dense", "heads-first", "k-then-v", "v-then-k", "padded", "strided", "misaligned", "sparse"
]
SHARED_ROWS = ("k-then-v", "v-then-k")
# The axes of any cache.
_OF_CACHES = ("append",)
VDim: TypeAlias = Annotated[
    int, Meta(ge=0, le=WIDEST_HEAD), Axis(words="v and k differ in width", shared_with=_OF_CACHES)
]
Page: TypeAlias = Annotated[
    int, Meta(ge=1, le=2**20), Axis(words="pages do not hold 16 tokens", shared_with=_OF_CACHES)
]
SparePages: TypeAlias = Annotated[int, Meta(ge=1, le=2**24), Axis(shared_with=_OF_CACHES)]
CacheLayout: TypeAlias = Annotated[_Layout, Axis(tabulated=True, shared_with=_OF_CACHES)]


class StoreAxes(RotationAxes, frozen=True, kw_only=True):
    store: Annotated[Literal["none", "kv", "k"], TABULATED] = "none"
    v_dim: VDim = 0
    page: Page = 16
    spare_pages: SparePages = 2
    cache_layout: CacheLayout = "dense"
    slot_order: Literal["scattered", "paged", "all-padding"] = "scattered"
    padding: Literal["none", "store", "token"] = "none"


@dataclass(frozen=True, kw_only=True)
class StoreTerms:
    keys: Literal["both", "cache"] = "both"  # in place, where k's result must be


@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    padding: Literal["store", "token", "none"] = "store"


def page_count(case: StoreAxes) -> int:
    return -(-case.batch * case.seq // case.page) + case.spare_pages


class StoreSpec(Spec):
    name = "store"
    axes = StoreAxes
    causes = ("cache",)
    parameters = (("v", "k_cache", "v_cache", "slots"),)
    limits = ("keys",)

    def fit(self, axes: dict[str, Any]) -> None:
        if not axes["k_heads"]:
            raise Impossible("a cache store needs key heads")
        if axes["cache_layout"] in SHARED_ROWS and axes["store"] != "kv":
            raise Impossible("a shared row holds both k and v")
        if axes["slot_order"] == "all-padding" and axes["padding"] == "none":
            raise Impossible("without padding, every token has a slot")
        if axes["store"] != "kv" or axes["v_dim"] == axes["head_dim"] or axes["packed_v"]:
            axes["v_dim"] = 0

    def takes(self, names: Collection[str], options: StoreOptions) -> dict[str, tuple[object, ...]]:
        with_v, packed = "v_cache" in names, "qkv" in names
        given = packed or ("k" in names and with_v == ("v" in names))
        if "k_cache" not in names or "slots" not in names or not given:
            raise ValueError("a store takes k, k_cache and slots, and v with v_cache or neither")
        axes = {
            "store": ("kv" if with_v else "k",),
            "padding": tuple(dict.fromkeys((options.padding, "none"))),
        }
        return axes | ({"v_dim": (0,)} if packed else {})

    def redeclared(
        self, options: Any, causes: set[str], failing: Sequence[StoreAxes]
    ) -> Iterator[list[Changes]]:
        if "cache" in causes and options.inplace is True and options.keys == "both":
            yield [{"keys": "cache"}]
        if options.padding == "store" and any(case.padding != "none" for case in failing):
            yield [{"padding": "token"}]

    def elements(self, case: StoreAxes) -> int:
        return page_count(case) * case.page * case.k_heads * max(case.head_dim, case.v_dim)

    def v_width(self, case: StoreAxes) -> int:
        return case.v_dim or case.head_dim if case.store == "kv" else 0
