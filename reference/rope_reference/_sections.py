"""Which of a token's position coordinates drives each pair."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rope_reference._arguments import WIDEST_HEAD, whole

SectionLayout: TypeAlias = Literal["blocked", "alternating", "imrope"]


def pair_axes(layout: SectionLayout, sections: Sequence[int], pairs: int) -> NDArray[np.int64]:
    """The axis of every pair, for sections counted in pairs.

    Blocked sections are consecutive runs that cover every pair. Alternating axes take turns, and
    axis 0 takes over the turns of an axis whose section is used up. In ggml's imrope, the first three
    take turns, and the fourth takes over.
    """
    counts = np.array(
        [whole("a section", count, least=0, most=WIDEST_HEAD) for count in sections], dtype=np.int64
    )
    if not counts.size:
        raise ValueError("sections must not be empty")
    if layout == "blocked":
        if counts.sum() != pairs:
            raise ValueError(f"sections {counts.tolist()} must add up to the {pairs} rotated pairs")
        return np.repeat(np.arange(counts.size, dtype=np.int64), counts)
    if layout == "alternating":
        turn, axis = np.divmod(np.arange(pairs, dtype=np.int64), counts.size)
        return np.where(turn < counts[axis], axis, 0)
    if layout == "imrope":
        turn, axis = np.divmod(np.arange(pairs, dtype=np.int64), 3)
        return np.where(turn < counts[axis], axis, 3)
    raise ValueError(f"the section layout must be 'blocked', 'alternating' or 'imrope', not {layout!r}")
