"""ggml's rope modes: which axis drives each pair, and at what frequency."""

import math
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from rope_reference._arguments import WIDEST_HEAD, positive, whole
from rope_reference._scaling import yarn_pair


class Mode(IntEnum):
    NORM = 0
    NEOX = 2
    MROPE = 8
    VISION = 24
    IMROPE = 40

    @classmethod
    def _missing_(cls, value: object) -> None:
        known = ", ".join(f"{mode.value} ({mode.name.lower()})" for mode in cls)
        raise ValueError(f"mode must be one of {known}, not {value!r}")


def axes_and_rungs(
    mode: Mode, sections: Sequence[int] | None, pairs: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each pair's position axis, and its rung on the ladder of frequencies."""
    pair = np.arange(pairs, dtype=np.int64)
    if mode in (Mode.NORM, Mode.NEOX):
        return np.zeros_like(pair), pair
    if sections is None or len(sections) > 4 or not any(sections):
        raise ValueError(f"mode {mode.value} needs up to four sections, not all zero; got {sections!r}")
    counts = np.zeros(4, dtype=np.int64)
    counts[: len(sections)] = [
        whole("each of sections", count, least=0, most=WIDEST_HEAD) for count in sections
    ]
    sector = pair % counts.sum()
    if mode is Mode.IMROPE:
        return np.where(sector < 3 * counts[sector % 3], sector % 3, 3), pair
    axis = np.repeat(np.arange(4, dtype=np.int64), counts)[sector]
    return axis, sector - (counts.cumsum() - counts)[axis] if mode is Mode.VISION else pair


def yarn_ramp(
    pairs: int, n_dims: int, freq_base: float, n_ctx_orig: int, beta_fast: float, beta_slow: float
) -> NDArray[np.float64]:
    """1 for the pairs that keep their frequency, falling to 0 for those that are scaled in full."""
    if freq_base == 1:
        raise ValueError("a non-zero ext_factor needs a freq_base other than 1")
    context = whole("n_ctx_orig", n_ctx_orig)
    low = max(0, math.floor(yarn_pair(positive("beta_fast", beta_fast), n_dims, freq_base, context)))
    high = min(n_dims - 1, math.ceil(yarn_pair(positive("beta_slow", beta_slow), n_dims, freq_base, context)))
    ramp: NDArray[np.float64] = 1 - np.clip((np.arange(pairs) - low) / max(0.001, high - low), 0, 1)
    return ramp
