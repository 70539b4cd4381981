"""Where the caches lie in memory, as views of [pages, page, k_heads, width]."""

from rope_bench._cases.case import Case, page_count
from rope_bench._operands.layouts import Placement, dense_strides, laid_out

_ALONE = {"dense": "contiguous", "sparse": "sparse-batch"}


def place_caches(case: Case) -> dict[str, tuple[str, Placement]]:
    """For k, and v if it is stored: the name of its buffer, and its place there."""
    rows, layout = (page_count(case), case.page, case.k_heads), case.cache_layout
    widths = {name: case.v_dim or case.head_dim if name == "v" else case.head_dim for name in case.store}
    if layout not in ("k-then-v", "v-then-k"):
        return {
            name: ("", laid_out((*rows, width), _ALONE.get(layout, layout))) for name, width in widths.items()
        }
    strides, first = dense_strides((*rows, sum(widths.values()))), layout[0]
    return {
        name: ("kv", Placement((*rows, width), strides, 0 if name == first else widths[first]))
        for name, width in widths.items()
    }
