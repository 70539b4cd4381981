"""Appending to a cache, and attention over it with its bound. reference/bound.md derives that.

`xp` is numpy or torch. Queries are [..., m, head_dim], keys [..., n, head_dim] and values [..., n, width].
"""

import math
from dataclasses import dataclass
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rope_reference._arguments import positive, reals
from rope_reference._bound import Format
from rope_reference._fused import paged_store
from rope_reference._pairs import Array
from rope_reference._tables import head_vectors

_LARGEST_SLIP = 100.0  # of a score. Past it the bound says nothing, and must only stay finite


def softmax(xp: ModuleType, scores: Array, seen: Array) -> Array:
    """Over the places that each query sees."""
    scores = xp.where(seen, scores, -math.inf)
    powers = xp.exp(scores - xp.amax(scores, -1)[..., None])
    return powers / powers.sum(-1)[..., None]


@dataclass(frozen=True)
class Softmax:
    """How one kernel may round in attention."""

    narrow: Format  # of q, k, the scores, the weights and partial outputs
    wide: Format  # of its sums and its exponential

    def score_error(self, q: Array, q_error: Array, keys: Array, key_error: Array, scores: Array) -> Array:
        """q and its error include the softmax's scale."""
        narrow, wide = self.narrow, self.wide.roundoff
        # Each is rounded once it is turned, and again once it is scaled.
        q_error = q_error + 2 * narrow.roundoff * (abs(q) + q_error) + 2 * narrow.underflow
        key_error = key_error + narrow.roundoff * (abs(keys) + key_error) + narrow.underflow
        q_error = q_error + (q.shape[-1] + 4) * wide * (abs(q) + q_error)
        error = q_error @ (abs(keys) + key_error).swapaxes(-1, -2) + abs(q) @ key_error.swapaxes(-1, -2)
        return error + 2 * narrow.roundoff * (abs(scores) + error)

    def output_error(
        self, xp: ModuleType, weights: Array, scores: Array, slip: Array, values: Array, output: Array
    ) -> Array:
        """Before the output's own rounding. `slip` is each score's error."""
        narrow, wide, count = self.narrow, self.wide.roundoff, weights.shape[-1]
        largest = xp.amax(abs(scores) * (weights > 0), -1)[..., None]
        slip = slip + (2 * narrow.roundoff + (2 * count + 64 + 8 * largest) * wide)
        growth = xp.expm1(xp.clip(slip, None, _LARGEST_SLIP))
        moved = weights * growth / (weights / (1 + growth)).sum(-1)[..., None]
        flushed = narrow.underflow * (1 + abs(values).sum(-2)[..., None, :])
        return moved @ abs(values) + moved.sum(-1)[..., None] * abs(output) + flushed


def append_to_cache(
    cache: ArrayLike, x: ArrayLike, cache_seqlens: ArrayLike, block_table: ArrayLike | None = None
) -> NDArray[np.float64]:
    """A copy of the cache, with token i of x's batch row b at that row's place cache_seqlens[b] + i.

    The cache is [batch, capacity, heads, width]; or with a `block_table`, [pages, page, heads, width].
    """
    held, tokens = head_vectors("cache", cache), head_vectors("x", x)
    slots = _slots(held, len(tokens), block_table)
    lengths = _lengths("cache_seqlens", cache_seqlens, len(tokens), 0, slots.shape[1] - tokens.shape[1])
    places = lengths[:, None] + np.arange(tokens.shape[1])
    return paged_store(held, tokens, np.take_along_axis(slots, places, 1))


def attention(
    q: ArrayLike,
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    lengths: ArrayLike,
    block_table: ArrayLike | None = None,
    *,
    causal: bool = True,
    softmax_scale: float | None = None,
) -> NDArray[np.float64]:
    """[batch, seq, heads, v's width], for a rotated q over caches that hold lengths[b] tokens of row b.

    The queries are the last of those tokens. Neighbouring heads of q share a head of the caches.
    """
    queries, keys, values = head_vectors("q", q), head_vectors("k_cache", k_cache), reals("v_cache", v_cache)
    (batch, seq, heads, width), key_heads = queries.shape, keys.shape[2]
    if keys.shape[3] != width or not key_heads or heads % key_heads or values.shape[:-1] != keys.shape[:-1]:
        raise ValueError(f"q {queries.shape}, k_cache {keys.shape} and v_cache {values.shape} do not fit")
    scale = width**-0.5 if softmax_scale is None else positive("softmax_scale", softmax_scale)
    slots, output = _slots(keys, batch, block_table), np.zeros((batch, seq, heads, values.shape[3]))
    for row, length in enumerate(_lengths("lengths", lengths, batch, seq, slots.shape[1])):
        where = np.divmod(slots[row, :length], keys.shape[1])
        k, v = (x[where].repeat(heads // key_heads, 1).swapaxes(0, 1) for x in (keys, values))
        last = np.arange(length - seq, length)[:, None] if causal else length
        scores = scale * queries[row].swapaxes(0, 1) @ k.swapaxes(1, 2)
        output[row] = (softmax(np, scores, np.arange(length) <= last) @ v).swapaxes(0, 1)
    return output


def _slots(cache: NDArray[np.float64], batch: int, block_table: ArrayLike | None) -> NDArray[np.int64]:
    """[batch, capacity]: each place of a row, as page × page size + its place in the page."""
    if block_table is None and len(cache) != batch:
        raise ValueError(f"with no block_table, a cache has {batch} batch rows, not {len(cache)}")
    pages = np.arange(batch)[:, None] if block_table is None else np.asarray(block_table)
    if pages.dtype.kind not in "iu" or pages.ndim != 2 or len(pages) != batch:
        raise ValueError(f"block_table must hold integers, in {batch} rows")
    if ((pages < 0) | (pages >= len(cache))).any():
        raise ValueError(f"block_table must hold pages from 0 to {len(cache) - 1}")
    slots: NDArray[np.int64] = pages.astype(np.int64)[..., None] * cache.shape[1] + np.arange(cache.shape[1])
    return slots.reshape(batch, pages.shape[1] * cache.shape[1])


def _lengths(name: str, given: ArrayLike, batch: int, least: int, most: int) -> NDArray[np.int64]:
    lengths = np.asarray(given)
    fits = lengths.dtype.kind in "iu" and lengths.shape == (batch,)
    if not fits or ((lengths < least) | (lengths > most)).any():
        raise ValueError(f"{name} must hold {batch} integers, each from {least} to {most}")
    return lengths.astype(np.int64)
