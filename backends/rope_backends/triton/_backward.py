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
    mean_of,
    products,
    store_head,
    tile_factors,
    tile_positions,
    weighted,
    widened,
)

_ANY_VALUE = [
    *("rows", "position_axis", "position_b", "position_s", "magnitude"),
    *("tokens", "seq", "seq_inverse", "q_programs", "k_programs"),
]


@triton.jit
def _turns(
    tile: tl.tuple, tables: tl.tuple, places: tl.tuple,
    F: constexpr, AXES: constexpr, REAL: constexpr, FAST_SINE: constexpr,
) -> tl.tuple:  # fmt: skip
    """The factors of the pairs, and of their tail."""
    turns: tl.tuple = ()
    for tail in tl.static_range(2 if F.tile_tail else 1):
        positions = tile_positions(tile, places, _pairs(tail, F), F, AXES)
        turns += (tile_factors(tile, positions, tables, F, REAL, FAST_SINE),)
    return turns


@triton.jit
def _pairs(TAIL: constexpr, F: constexpr) -> tensor:
    return F.tile_pairs + channels(F.tile_tail) if TAIL else channels(F.tile_pairs)


@triton.jit
def _turned_back(given: tl.tuple, turns: tl.tuple, live: tensor, F: constexpr) -> tl.tuple:
    """A pair that does not exist has NaN for its factors, which must stay out of the sums."""
    g: tl.tuple = ()
    for tail in tl.static_range(len(turns)):
        c1, s1, c2, s2 = turns[tail]
        first, second, exists = given[2 * tail], given[2 * tail + 1], live & (_pairs(tail, F) < F.pairs)
        g += tl.where(exists, first * c1 + second * s2, 0), tl.where(exists, second * c2 - first * s1, 0)
    if F.tile_rest:
        g += (given[len(given) - 1],)
    return g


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
def _store_share(shares: tensor, program: tensor, sums: tl.tuple, FIRST: constexpr, F: constexpr) -> None:
    """`shares` is [programs, weights], and `sums` are those of the heads from FIRST on."""
    HEADS: constexpr = F.heads if F.norm == "token" else 1
    share: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        by_head = tl.sum(sums[i], 0, keep_dims=True)
        share += (by_head if F.norm == "token" else tl.sum(by_head, 1, keep_dims=True),)
    h = FIRST + tl.arange(0, share[0].shape[1])[None, :, None]
    rows = shares + (program.to(tl.int64) * HEADS + h) * F.width
    store_head((rows, 1), share, h < HEADS, None, F.read_adjacent, F)


@triton.jit
def _step(
    tiles: tl.tuple, x: tl.tuple, gradient: tl.tuple, dx: tl.tuple, weights: tl.tuple, sums: tl.tuple,
    tables: tl.tuple, places: tl.tuple, eps: tensor, F: constexpr, AXES: constexpr, FAST_SINE: constexpr,
) -> tl.tuple:  # fmt: skip
    """Stores dx for the tiles that share a norm, and returns each one's sums for dweight."""
    REAL: constexpr = eps.dtype
    held: tl.tuple = ()
    squares: tl.tuple = ()
    dots: tl.tuple = ()
    for n in tl.static_range(len(tiles)):
        _, b, s, h, _, live = tiles[n]
        head = widened(load_head(head_addresses(x, b, s, h, F.unit), live, F.read_adjacent, F), REAL)
        given = widened(load_head(head_addresses(gradient, b, s, h, F.unit), live, F.write_adjacent, F), REAL)
        if n == 0 or tables[4][2] is not None:  # the tables' stride for heads, if they have one
            turns = _turns(tiles[n], tables, places, F, AXES, REAL, FAST_SINE)
        g = _turned_back(given, turns, live, F)
        z = weighted(g, weights[n], F) if weights is not None else g
        squares, dots = products(head, head, squares, F), products(z, head, dots, F)
        held += ((head, g, z),)
    r = tl.rsqrt(mean_of(squares, F) + eps)
    mean = mean_of(dots, F) * r

    all_sums: tl.tuple = ()
    for n in tl.static_range(len(tiles)):
        _, b, s, h, _, live = tiles[n]
        head, g, z = held[n]
        result: tl.tuple = ()
        own_sums: tl.tuple = ()
        for i in tl.static_range(len(head)):
            normed = head[i] * tl.where(live, r, 0)
            result += ((z[i] - normed * mean) * r,)
            own_sums += (sums[n][i] + g[i] * normed,)
        store_head(head_addresses(dx, b, s, h, F.unit), result, live, None, F.read_adjacent, F)
        all_sums += (own_sums,)
    return all_sums


@triton.jit
def _steps(
    program: tensor, programs: tensor, x: tl.tuple, gradient: tl.tuple, dx: tl.tuple, weight: tensor,
    shares: tensor, tables: tl.tuple, places: tl.tuple, eps: tensor, all_tokens: tl.tuple,
    F: constexpr, AXES: constexpr, FAST_SINE: constexpr, STAGES: constexpr, SEQ_FIRST: constexpr,
) -> None:  # fmt: skip
    """One program's part of q or k. A step takes one tile; or for a norm over the token, one tile for each
    run of the token's heads, since a single tile would be padded to a power of two."""
    TILES_A_TOKEN: constexpr = triton.cdiv(F.heads, F.tile_heads)
    TILES: constexpr = TILES_A_TOKEN if F.norm == "token" else 1
    everywhere = _tile_of_zeros(F.tile_tokens, F.tile_heads, 1, tl.int32) == 0
    loaded: tl.tuple = ()
    sums: tl.tuple = ()
    for n in tl.static_range(TILES):
        sums += (_zeros(F, eps.dtype),)
        if weight is not None:
            loaded += (load_weights(weight, _run_of_heads(n, F), everywhere, F),)

    steps = tl.cdiv(all_tokens[1], F.tile_tokens).to(tl.int32) * (TILES_A_TOKEN // TILES)
    for step in tl.range(program, steps, programs, num_stages=STAGES):
        token, b, s, h, has_token, live = find_tile(tl.cast(step * TILES, tl.uint32), all_tokens, F)
        if SEQ_FIRST:
            b, s = s, b
        tiles: tl.tuple = ()
        for i in tl.static_range(TILES):
            if F.norm == "token":
                h = _run_of_heads(i, F)
                live = has_token[:, None, None] & (h < F.heads)
            tiles += ((token, b, s, h, has_token, live),)
        weights = loaded if weight is not None else None
        sums = _step(tiles, x, gradient, dx, weights, sums, tables, places, eps, F, AXES, FAST_SINE)
    if shares is not None:
        for j in tl.static_range(TILES):
            _store_share(shares, program, sums[j], j * F.tile_heads, F)


@triton.jit
def _run_of_heads(N: constexpr, F: constexpr) -> tensor:
    return (N * F.tile_heads + tl.arange(0, F.tile_heads)[None, :, None]).to(tl.int64)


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
    tokens: uint32, seq: uint32, seq_inverse: int64, q_programs: int32, k_programs: int32,
    Q: constexpr, K: constexpr, REAL: constexpr, FAST_SINE: constexpr, EARLY: constexpr, STAGES: constexpr,
    SEQ_FIRST: constexpr,
) -> None:  # fmt: skip
    """The first programs take q, and the others k. Q and K are each a Form, or None for an empty tensor.

    Tokens are counted in the order of memory. With SEQ_FIRST, `seq` is the size of the batch."""
    program, strides = tl.program_id(0), (table_b, table_s, table_h, table_c)
    tables = cos, sin, second_cos, second_sin, strides, rows, frequencies, magnitude, conjugate
    places = positions, pair_axis, position_axis, position_b, position_s
    shared = tables, places, tl.full((1,), eps, REAL), (tl.zeros_like(tokens), tokens, seq, seq_inverse)
    wait_for_last_kernel(EARLY)
    if program < q_programs:
        if Q is not None:
            _steps(
                program, q_programs, (q, q_b, q_s, q_h, q_c),
                (q_grad, q_grad_b, q_grad_s, q_grad_h, q_grad_c),
                (dq, dq_b, dq_s, dq_h, dq_c), q_weight, q_shares, *shared, Q, axes, FAST_SINE, STAGES,
                SEQ_FIRST,
            )  # fmt: skip
    elif K is not None:
        _steps(
            program - q_programs, k_programs, (k, k_b, k_s, k_h, k_c),
            (k_grad, k_grad_b, k_grad_s, k_grad_h, k_grad_c),
            (dk, dk_b, dk_s, dk_h, dk_c), k_weight, k_shares, *shared, K, axes, FAST_SINE, STAGES, SEQ_FIRST,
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
