"""A whole chain in one launch, for any layout. For each head x of q and k:

    y = x / sqrt(mean(x²) + eps) · (weight + offset)    the mean is over the head, or over the token
    (u, v) → (u·cos − v·sin, u·sin + v·cos)             for each pair of y's span
    out = y, or fp8(y / scale)                          with slots, k's goes to its slot in the cache

v takes the last step alone. A program takes a tile of [tokens, heads, channels] from one of the three.
"""

import triton
import triton.language as tl
from triton.language import constexpr, int32, int64, tensor, uint32

from rope_backends.triton._pieces import divided, wait_for_last_kernel
from rope_backends.triton._tiles import (
    channels,
    find_tile,
    head_addresses,
    load,
    load_head,
    load_weights,
    look_ahead,
    mean_of,
    products,
    store,
    store_head,
    tile_factors,
    tile_positions,
    weighted,
    widened,
)

_ANY_VALUE = [
    *("rows", "position_axis", "position_b", "position_s", "magnitude"),
    *("tokens", "chunk", "seq", "seq_inverse", "page", "page_inverse", "capacity", "first_k", "first_v"),
    "ahead",
]


@triton.jit
def _normalised(head: tl.tuple, weights: tl.tuple, eps: tensor, F: constexpr) -> tl.tuple:
    """x / sqrt(mean(x²) + eps) · (weight + offset), in the type of eps."""
    head = widened(head, eps.dtype)
    inverse_rms = tl.rsqrt(mean_of(products(head, head, (), F), F) + eps)
    head = weighted(head, weights, F)
    normalised: tl.tuple = ()
    for i in tl.static_range(len(head)):
        normalised += (head[i] * inverse_rms,)
    return normalised


@triton.jit
def _turned(u: tensor, v: tensor, turns: tl.tuple) -> tuple[tensor, tensor]:
    c1, s1, c2, s2 = turns
    u, v = u.to(c1.dtype), v.to(c1.dtype)
    return u * c1 - v * s1, u * s2 + v * c2


@triton.jit
def _gain(scale: tensor, MULTIPLIES: constexpr, REAL: constexpr) -> tensor:
    given = tl.load(scale).to(REAL)
    return given if MULTIPLIES else 1 / given


@triton.jit
def _destination(
    y: tl.tuple, tile: tl.tuple, slots: tensor, pages: tl.tuple, F: constexpr
) -> tuple[tl.tuple, tensor]:
    """Where each head's result goes, and whether it does. A slot outside the cache is skipped."""
    token, b, s, h, has_token, live = tile
    if slots is not None:
        # A cache is [pages, page, heads, channels], so a page and a place in it stand for b and s.
        page, page_inverse, capacity = pages
        slot = tl.load(slots + token, has_token, -1)
        live &= ((slot >= 0) & (slot < capacity))[:, None, None]
        b, s = divided(slot.to(tl.uint32), page, page_inverse)
    return head_addresses(y, b.to(tl.int64), s.to(tl.int64), h, F.unit), live


@triton.jit
def _turn(
    tile: tl.tuple, x: tl.tuple, y: tl.tuple, weight: tensor, scale: tensor, slots: tensor,
    pages: tl.tuple, tables: tl.tuple, places: tl.tuple, eps: tensor, ahead: tl.tuple,
    F: constexpr, AXES: constexpr, REAL: constexpr, FAST_SINE: constexpr,
) -> None:  # fmt: skip
    """A tile of q or k."""
    _, b, s, h, _, live = tile
    head = load_head(head_addresses(x, b, s, h, F.unit), live, F.read_adjacent, F)
    weights = load_weights(weight, h, live, F) if weight is not None else None
    y, kept = _destination(y, tile, slots, pages, F)
    gain = _gain(scale, F.multiplies, REAL) if scale is not None else None
    positions = tile_positions(tile, places, channels(F.tile_pairs), F, AXES)
    if F.tile_tail:
        tail_positions = tile_positions(tile, places, F.tile_pairs + channels(F.tile_tail), F, AXES)
    if ahead[0] is not None:
        look_ahead(x, tile, ahead, F)
    # These loads are in flight while the factors are found. In place, a pair may go where another was read.
    tl.debug_barrier()
    turns = tile_factors(tile, positions, tables, F, REAL, FAST_SINE)
    if F.tile_tail:
        tail_turns = tile_factors(tile, tail_positions, tables, F, REAL, FAST_SINE)

    if F.norm != "none":
        head = _normalised(head, weights, eps, F)
    result: tl.tuple = _turned(head[0], head[1], turns)
    if F.tile_tail:
        result += _turned(head[2], head[3], tail_turns)
    if F.tile_rest:
        result += (head[len(head) - 1],)
    store_head(y, result, kept, gain, F.write_adjacent, F)


@triton.jit
def _move(
    tile: tl.tuple, x: tl.tuple, y: tl.tuple, scale: tensor, slots: tensor, pages: tl.tuple,
    F: constexpr, REAL: constexpr,
) -> None:  # fmt: skip
    """A tile of v."""
    _, b, s, h, _, live = tile
    n = channels(F.tile_rest)
    values = load(head_addresses(x, b, s, h, F.unit), n, live & (n < F.width))
    y, kept = _destination(y, tile, slots, pages, F)
    gain = _gain(scale, F.multiplies, REAL) if scale is not None else None
    store(y, n, values, kept & (n < F.width), gain)


@triton.jit(do_not_specialize=_ANY_VALUE)
def fused(
    q: tensor, q_b: tensor, q_s: tensor, q_h: tensor, q_c: tensor,
    k: tensor, k_b: tensor, k_s: tensor, k_h: tensor, k_c: tensor,
    v: tensor, v_b: tensor, v_s: tensor, v_h: tensor, v_c: tensor,
    q_out: tensor, q_out_b: tensor, q_out_s: tensor, q_out_h: tensor, q_out_c: tensor,
    k_out: tensor, k_out_b: tensor, k_out_s: tensor, k_out_h: tensor, k_out_c: tensor,
    v_out: tensor, v_out_b: tensor, v_out_s: tensor, v_out_h: tensor, v_out_c: tensor,
    q_weight: tensor, k_weight: tensor, eps: tl.float64,
    q_scale: tensor, k_scale: tensor, v_scale: tensor,
    slots: tensor, page: uint32, page_inverse: int64, capacity: int64,
    cos: tensor, sin: tensor, second_cos: tensor, second_sin: tensor,
    table_b: tensor, table_s: tensor, table_h: tensor, table_c: tensor, rows: int64,
    positions: tensor, position_axis: int64, position_b: int64, position_s: int64, axes: constexpr,
    frequencies: tensor, pair_axis: tensor, magnitude: tl.float64, conjugate: constexpr,
    tokens: uint32, chunk: uint32, seq: uint32, seq_inverse: int64, first_k: int32, first_v: int32,
    ahead: tensor,
    Q: constexpr, K: constexpr, V: constexpr, REAL: constexpr, FAST_SINE: constexpr, EARLY: constexpr,
) -> None:  # fmt: skip
    """Along the grid's second axis, programs go through chunks of tokens; along the first, through the tiles
    of q, k and v. Q, K and V are each a Form, or None if there is no such tensor."""
    number, first = tl.program_id(0), tl.program_id(1).to(tl.uint32) * chunk
    own_chunk = first, tl.minimum(chunk, tokens - first), seq, seq_inverse
    pages, strides = (page, page_inverse, capacity), (table_b, table_s, table_h, table_c)
    tables = cos, sin, second_cos, second_sin, strides, rows, frequencies, magnitude, conjugate
    places = positions, pair_axis, position_axis, position_b, position_s
    shared = pages, tables, places, tl.full((1,), eps, REAL), (ahead, tokens, seq, seq_inverse)
    wait_for_last_kernel(EARLY)
    if number < first_k:
        if Q is not None:
            _turn(
                find_tile(number, own_chunk, Q),
                (q, q_b, q_s, q_h, q_c), (q_out, q_out_b, q_out_s, q_out_h, q_out_c),
                q_weight, q_scale, None, *shared, Q, axes, REAL, FAST_SINE,
            )  # fmt: skip
    elif number < first_v:
        if K is not None:
            _turn(
                find_tile(number - first_k, own_chunk, K),
                (k, k_b, k_s, k_h, k_c), (k_out, k_out_b, k_out_s, k_out_h, k_out_c),
                k_weight, k_scale, slots, *shared, K, axes, REAL, FAST_SINE,
            )  # fmt: skip
    elif V is not None:
        _move(
            find_tile(number - first_v, own_chunk, V),
            (v, v_b, v_s, v_h, v_c), (v_out, v_out_b, v_out_s, v_out_h, v_out_c),
            v_scale, slots, pages, V, REAL,
        )  # fmt: skip
