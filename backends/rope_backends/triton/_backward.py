"""The backward pass of a norm and rotation. For each head x of q and k, and the gradient of its result:

    g = that gradient, rotated back
    r = 1 / sqrt(mean(x²) + eps)          the means are over the head, or over the token
    z = g · (weight + offset)
    dx = r · (z − r·x · mean(z · r·x))
    dweight = the sum of g · r·x over all tokens, and over the heads that share the weight

Each program keeps its own share of dweight, and a second kernel adds up the shares in a fixed order. So the
result has the same bits on every run.
"""

import triton
import triton.language as tl
from triton.language import constexpr, int32, int64, tensor, uint32

from rope_backends.triton._pieces import wait_for_last_kernel
from rope_backends.triton._tiles import (
    channels,
    find_tile,
    head_addresses,
    load_head,
    load_weights,
    look_ahead,
    mean_product,
    store_head,
    tile_factors,
    tile_positions,
    weighted,
    widened,
)

_ANY_VALUE = [
    *("rows", "position_axis", "position_b", "position_s", "magnitude"),
    *("tokens", "seq", "seq_inverse", "q_programs", "k_programs", "ahead"),
]


@triton.jit
def _turned_back(
    first: tensor, second: tensor, j: tensor, tile: tl.tuple, tables: tl.tuple, places: tl.tuple,
    F: constexpr, AXES: constexpr, FAST_SINE: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """The pairs j. A pair that does not exist has NaN for its factors, which must stay out of the sums."""
    positions = tile_positions(tile, places, j, F, AXES)
    c1, s1, c2, s2 = tile_factors(tile, positions, tables, F, first.dtype, FAST_SINE)
    exists = tile[5] & (j < F.pairs)
    return tl.where(exists, first * c1 + second * s2, 0), tl.where(exists, second * c2 - first * s1, 0)


@triton.jit
def _tile_of_zeros(TOKENS: constexpr, HEADS: constexpr, CHANNELS: constexpr, DTYPE: constexpr) -> tensor:
    return tl.zeros((TOKENS, HEADS, CHANNELS), DTYPE)


@triton.jit
def _zeros(F: constexpr, REAL: constexpr) -> tl.tuple:
    """In the pieces of `load_head`."""
    pairs = _tile_of_zeros(F.tile_tokens, F.tile_heads, F.tile_pairs, REAL)
    zeros: tl.tuple = (pairs, pairs)
    if F.tile_tail:
        tail = _tile_of_zeros(F.tile_tokens, F.tile_heads, F.tile_tail, REAL)
        zeros += (tail, tail)
    if F.tile_rest:
        zeros += (_tile_of_zeros(F.tile_tokens, F.tile_heads, F.tile_rest, REAL),)
    return zeros


@triton.jit
def _store_share(shares: tensor, program: tensor, sums: tl.tuple, F: constexpr) -> None:
    """`shares` is [programs, weights]."""
    HEADS: constexpr = F.heads if F.norm == "token" else 1
    share: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        by_head = tl.sum(sums[i], 0, keep_dims=True)
        share += (by_head if F.norm == "token" else tl.sum(by_head, 1, keep_dims=True),)
    h = tl.arange(0, share[0].shape[1])[None, :, None]
    rows = shares + (program.to(tl.int64) * HEADS + h) * F.width
    store_head((rows, 1), share, h < HEADS, None, F.read_adjacent, F)


@triton.jit
def _tiles_backward(
    program: tensor, programs: tensor, x: tl.tuple, gradient: tl.tuple, dx: tl.tuple,
    weight: tensor, shares: tensor, tables: tl.tuple, places: tl.tuple, eps: tensor, ahead: tl.tuple,
    F: constexpr, AXES: constexpr, FAST_SINE: constexpr, STAGES: constexpr,
) -> None:  # fmt: skip
    """One program's tiles of q or k. With a norm over the token, each has the same heads."""
    REAL: constexpr = eps.dtype
    _, tokens, seq, seq_inverse = ahead
    tiles = tl.cdiv(tokens, F.tile_tokens).to(tl.int32) * triton.cdiv(F.heads, F.tile_heads)
    all_heads = tl.arange(0, F.tile_heads)[None, :, None]
    everywhere = _tile_of_zeros(F.tile_tokens, F.tile_heads, 1, tl.int32) == 0
    weights = load_weights(weight, all_heads, everywhere, F) if weight is not None else None
    sums = _zeros(F, REAL)
    for number in tl.range(program, tiles, programs, num_stages=STAGES):
        tile = find_tile(tl.cast(number, tl.uint32), (tl.zeros_like(tokens), tokens, seq, seq_inverse), F)
        b, s, h, live = tile[1], tile[2], tile[3], tile[5]
        head = widened(load_head(head_addresses(x, b, s, h, F.unit), live, F.read_adjacent, F), REAL)
        given = widened(load_head(head_addresses(gradient, b, s, h, F.unit), live, F.write_adjacent, F), REAL)
        if ahead[0] is not None:
            look_ahead(x, tile, ahead, F)
            look_ahead(gradient, tile, ahead, F)
        g: tl.tuple = _turned_back(
            given[0], given[1], channels(F.tile_pairs), tile, tables, places, F, AXES, FAST_SINE
        )
        if F.tile_tail:
            tail = F.tile_pairs + channels(F.tile_tail)
            g += _turned_back(given[2], given[3], tail, tile, tables, places, F, AXES, FAST_SINE)
        if F.tile_rest:
            g += (given[len(given) - 1],)

        z = weighted(g, weights, F)
        r = tl.where(live, tl.rsqrt(mean_product(head, head, F) + eps), 0)
        mean = mean_product(z, head, F) * r
        result: tl.tuple = ()
        added: tl.tuple = ()
        for i in tl.static_range(len(head)):
            normed = head[i] * r
            result += ((z[i] - normed * mean) * r,)
            added += (sums[i] + g[i] * normed,)
        sums = added
        store_head(head_addresses(dx, b, s, h, F.unit), result, live, None, F.read_adjacent, F)
    if shares is not None:
        _store_share(shares, program, sums, F)


@triton.jit(do_not_specialize=_ANY_VALUE)
def backward(
    q: tensor, q_b: tensor, q_s: tensor, q_h: tensor, q_c: tensor,
    k: tensor, k_b: tensor, k_s: tensor, k_h: tensor, k_c: tensor,
    q_grad: tensor, q_grad_b: tensor, q_grad_s: tensor, q_grad_h: tensor, q_grad_c: tensor,
    k_grad: tensor, k_grad_b: tensor, k_grad_s: tensor, k_grad_h: tensor, k_grad_c: tensor,
    dq: tensor, dq_b: tensor, dq_s: tensor, dq_h: tensor, dq_c: tensor,
    dk: tensor, dk_b: tensor, dk_s: tensor, dk_h: tensor, dk_c: tensor,
    q_weight: tensor, k_weight: tensor, q_shares: tensor, k_shares: tensor, eps: tl.float64,
    cos: tensor, sin: tensor, second_cos: tensor, second_sin: tensor,
    table_b: tensor, table_s: tensor, table_h: tensor, table_c: tensor, rows: int64,
    positions: tensor, position_axis: int64, position_b: int64, position_s: int64, axes: constexpr,
    frequencies: tensor, pair_axis: tensor, magnitude: tl.float64, conjugate: constexpr,
    tokens: uint32, seq: uint32, seq_inverse: int64, q_programs: int32, k_programs: int32, ahead: tensor,
    Q: constexpr, K: constexpr, REAL: constexpr, FAST_SINE: constexpr, EARLY: constexpr, STAGES: constexpr,
) -> None:  # fmt: skip
    """The first programs take q, and the others k. Q and K are each a Form, or None for an empty tensor."""
    program, strides = tl.program_id(0), (table_b, table_s, table_h, table_c)
    tables = cos, sin, second_cos, second_sin, strides, rows, frequencies, magnitude, conjugate
    places = positions, pair_axis, position_axis, position_b, position_s
    shared = tables, places, tl.full((1,), eps, REAL), (ahead, tokens, seq, seq_inverse)
    wait_for_last_kernel(EARLY)
    if program < q_programs:
        if Q is not None:
            _tiles_backward(
                program, q_programs, (q, q_b, q_s, q_h, q_c),
                (q_grad, q_grad_b, q_grad_s, q_grad_h, q_grad_c),
                (dq, dq_b, dq_s, dq_h, dq_c), q_weight, q_shares, *shared, Q, axes, FAST_SINE, STAGES,
            )  # fmt: skip
    elif K is not None:
        _tiles_backward(
            program - q_programs, k_programs, (k, k_b, k_s, k_h, k_c),
            (k_grad, k_grad_b, k_grad_s, k_grad_h, k_grad_c),
            (dk, dk_b, dk_s, dk_h, dk_c), k_weight, k_shares, *shared, K, axes, FAST_SINE, STAGES,
        )  # fmt: skip


@triton.jit
def _add_up(
    shares: tensor, programs: tensor, total: tensor, count: tensor, ROWS: constexpr, COLUMNS: constexpr
) -> None:
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), shares.dtype.element_ty)
    for first in range(0, programs, ROWS):
        row = (first + tl.arange(0, ROWS))[:, None].to(tl.int64)
        sums += tl.load(shares + row * count + column, (row < programs) & (column < count), 0)
    tl.store(total + column, tl.sum(sums, 0).to(total.dtype.element_ty), column < count)


@triton.jit(do_not_specialize=["q_programs", "k_programs"])
def add_up_shares(
    q_shares: tensor, q_programs: int32, dq_weight: tensor, q_count: tensor,
    k_shares: tensor, k_programs: int32, dk_weight: tensor, k_count: tensor,
    ROWS: constexpr, COLUMNS: constexpr, EARLY: constexpr,
) -> None:  # fmt: skip
    """The grid is (runs of COLUMNS weights; q and k)."""
    wait_for_last_kernel(EARLY)
    if tl.program_id(1) == 0:
        _add_up(q_shares, q_programs, dq_weight, q_count, ROWS, COLUMNS)
    else:
        _add_up(k_shares, k_programs, dk_weight, k_count, ROWS, COLUMNS)
