"""A whole chain in one launch, for any layout: norm, rotation, fp8 and the paged store.

Widths and counts of heads are compiled in, as a model has one of each. Triton itself notices unit strides
and alignment, and then moves whole vectors. A tensor is a pointer and its four strides. Offsets are int64.
"""

import triton
import triton.language as tl
from triton.language import constexpr, int32, int64, tensor, uint32

from rope_backends.triton._pieces import divided, factors, pair_positions, prefetch, wait_then_release

_ANY_VALUE = [
    *("rows", "position_axis", "position_b", "position_s", "magnitude"),
    *("tokens", "chunk", "seq", "seq_inverse", "page", "page_inverse", "capacity", "first_k", "first_v"),
    "ahead",
]


@triton.jit
def _rows(tile: tensor, run: tl.tuple, HEADS: constexpr, ROWS: constexpr, EACH: constexpr) -> tl.tuple:
    """[ROWS]: the heads of one tile, where a token has EACH rows. `run` is a chunk of tokens."""
    first, count, seq, seq_inverse = run
    row = tile.to(tl.uint32) * ROWS + tl.arange(0, ROWS).to(tl.uint32)
    token, h = first + row // EACH, row % EACH
    b, s = divided(token, seq, seq_inverse)
    return token, b.to(tl.int64), s.to(tl.int64), h.to(tl.int64), (row // EACH < count) & (h < HEADS)


@triton.jit
def _heads(x: tl.tuple, b: tensor, s: tensor, h: tensor) -> tl.tuple:
    """Each row's address, and the stride between its channels."""
    return x[0] + (b * x[1] + s * x[2] + h * x[3])[:, None], x[4]


@triton.jit
def _load(x: tl.tuple, channel: tensor, mask: tensor) -> tensor:
    return tl.load(x[0] + channel.to(tl.int64) * x[1], mask, 0)


@triton.jit
def _look_ahead(x: tl.tuple, rows: tl.tuple, ahead: tl.tuple, FIRST: constexpr, COUNT: constexpr) -> None:
    """Prefetches so many channels of the same heads, of a later token."""
    token, _, _, h, live = rows
    distance, tokens, seq, seq_inverse = ahead
    b, s = divided(token + distance, seq, seq_inverse)
    STEP: constexpr = 512 // x[0].dtype.element_ty.primitive_bitwidth
    n = tl.arange(0, triton.next_power_of_2(triton.cdiv(COUNT, STEP)))[None, :] * STEP
    heads, stride = _heads(x, b.to(tl.int64), s.to(tl.int64), h)
    prefetch(
        heads + (FIRST + n).to(tl.int64) * stride, (live & (token + distance < tokens))[:, None] & (n < COUNT)
    )


@triton.jit
def _outside(WIDTH: constexpr, START: constexpr, PAIRS: constexpr, REST: constexpr) -> tuple[tensor, tensor]:
    """The channels outside the span, and which of them exist. At a head's end, they are plainly one run."""
    n = tl.arange(0, REST)[None, :]
    gap = 2 * PAIRS if START == 0 else 0 if START + 2 * PAIRS == WIDTH else tl.where(n < START, 0, 2 * PAIRS)
    return n + gap, n < WIDTH - 2 * PAIRS


@triton.jit
def _load_pairs(
    x: tl.tuple, live: tensor, START: constexpr, PAIRS: constexpr, HALF: constexpr, ADJACENT: constexpr
) -> tuple[tensor, tensor]:
    if ADJACENT:
        n = tl.arange(0, 2 * HALF)[None, :]
        both = _load(x, START + n, live & (n < 2 * PAIRS))
        u, v = both.reshape(both.shape[0], HALF, 2).split()
    else:
        j = tl.arange(0, HALF)[None, :]
        u, v = _load(x, START + j, live & (j < PAIRS)), _load(x, START + PAIRS + j, live & (j < PAIRS))
    return u, v


@triton.jit
def _inverse_rms(
    squares: tensor, eps: tensor, WIDTH: constexpr, HEADS: constexpr, BY_TOKEN: constexpr
) -> tensor:
    """[rows, 1], from each row's sum of squares."""
    mean = tl.sum(squares, 0, keep_dims=True) * (1 / HEADS) if BY_TOKEN else squares
    return tl.rsqrt(mean / WIDTH + eps)[:, None]


@triton.jit
def _weighted(x: tensor, weight: tensor, OFFSET: constexpr) -> tensor:
    return x * (weight.to(x.dtype) + tl.full((1,), OFFSET, x.dtype) if OFFSET != 0 else weight.to(x.dtype))


@triton.jit
def _gain(scale: tensor, MULTIPLIES: constexpr, REAL: constexpr) -> tensor:
    given = tl.load(scale).to(REAL)
    return given if MULTIPLIES else 1 / given


@triton.jit
def _places(y: tl.tuple, rows: tl.tuple, slots: tensor, pages: tl.tuple) -> tuple[tl.tuple, tensor]:
    """Where each row's result goes, and whether it does. A slot outside the cache is skipped."""
    token, b, s, h, live = rows
    if slots is not None:
        page, page_inverse, capacity = pages
        slot = tl.load(slots + token, live, -1)
        live = (slot >= 0) & (slot < capacity)
        b, s = divided(slot.to(tl.uint32), page, page_inverse)
    return _heads(y, b.to(tl.int64), s.to(tl.int64), h), live[:, None]


@triton.jit
def _store(
    y: tl.tuple, channel: tensor, values: tensor, mask: tensor, gain: tensor, ONE_RUN: constexpr = True
) -> None:
    channel = channel.to(tl.int64)
    if gain is not None:
        values = (values.to(gain.dtype) * gain).to(tl.float32)  # the cast to fp8 saturates
        if ONE_RUN and channel.shape[1] > 8:
            # For wider stores than the loads, the threads would first have to trade elements.
            channel = tl.max_contiguous(channel, [1, 8])
    tl.store(y[0] + channel * y[1], values.to(y[0].dtype.element_ty), mask)


@triton.jit
def _turn(
    rows: tl.tuple, x: tl.tuple, y: tl.tuple, weight: tensor, scale: tensor, slots: tensor, pages: tl.tuple,
    tables: tl.tuple, places: tl.tuple, eps: tensor, ahead: tl.tuple,
    HEADS: constexpr, WIDTH: constexpr, START: constexpr, PAIRS: constexpr, HALF: constexpr, REST: constexpr,
    AXES: constexpr, NORM: constexpr, NORM_OFFSET: constexpr, MULTIPLIES: constexpr,
    READ_ADJACENT: constexpr, WRITE_ADJACENT: constexpr, REAL: constexpr, FAST_SINE: constexpr,
) -> None:  # fmt: skip
    """A tile of q or k. HALF and REST are the pairs, and the other channels to move, up to a power of two."""
    _, b, s, h, live_rows = rows
    heads, j, live = _heads(x, b, s, h), tl.arange(0, HALF)[None, :], live_rows[:, None]
    u, v = _load_pairs(heads, live, START, PAIRS, HALF, READ_ADJACENT)
    if REST:
        outside, exists = _outside(WIDTH, START, PAIRS, REST)
        rest = _load(heads, outside, live & exists)
    if weight is not None:
        weights = weight + h[:, None] * (WIDTH if NORM == "token" else 0), 1
        u_weight, v_weight = _load_pairs(weights, live, START, PAIRS, HALF, READ_ADJACENT)
    y, kept = _places(y, rows, slots, pages)
    gain = _gain(scale, MULTIPLIES, REAL) if scale is not None else None
    positions, pair_axis, position_axis, position_b, position_s = places
    at = b * position_b + s * position_s
    if pair_axis is None:  # as a column, it would be loaded once for each element of a vector
        position, valid = (s if positions is None else tl.load(positions + at, live_rows, 0))[:, None], live
    else:
        position, valid = pair_positions(
            positions, pair_axis, at[:, None], s, live, j, PAIRS, AXES, position_axis
        )
    if ahead[0] is not None:
        _look_ahead(x, rows, ahead, 0 if REST else START, WIDTH if REST else 2 * PAIRS)
    # These loads are in flight while the factors are found. In place, a pair may go where another was read.
    tl.debug_barrier()
    cos, sin, second_cos, second_sin, strides, table_rows, frequencies, magnitude, conjugate = tables
    index = (b * strides[0] + h * strides[2])[:, None] + position * strides[1] + j.to(tl.int64) * strides[3]
    source = index, position, valid, j, PAIRS, table_rows, magnitude, conjugate
    c1, s1 = factors(cos, sin, frequencies, *source, REAL, FAST_SINE)
    c2, s2 = (c1, s1) if second_cos is None else factors(second_cos, second_sin, None, *source, REAL, False)

    u, v = u.to(REAL), v.to(REAL)
    if NORM != "none":
        squares = tl.sum(u * u + v * v, 1)
        if REST:
            rest = rest.to(REAL)
            squares += tl.sum(rest * rest, 1)
        inverse_rms = _inverse_rms(squares, eps, WIDTH, HEADS, NORM == "token")
        if weight is not None:
            u, v = _weighted(u, u_weight, NORM_OFFSET), _weighted(v, v_weight, NORM_OFFSET)
        u, v = u * inverse_rms, v * inverse_rms
        if REST:
            if weight is not None:
                rest = _weighted(rest, _load(weights, outside, live & exists), NORM_OFFSET)
            rest *= inverse_rms

    u, v = u * c1 - v * s1, u * s2 + v * c2
    if WRITE_ADJACENT:
        n = tl.arange(0, 2 * HALF)[None, :]
        _store(y, START + n, tl.interleave(u, v), kept & (n < 2 * PAIRS), gain)
    else:
        _store(y, START + j, u, kept & (j < PAIRS), gain)
        _store(y, START + PAIRS + j, v, kept & (j < PAIRS), gain)
    if REST:
        _store(y, outside, rest, kept & exists, gain, False)


@triton.jit
def _move(
    rows: tl.tuple, x: tl.tuple, y: tl.tuple, scale: tensor, slots: tensor, pages: tl.tuple,
    WIDTH: constexpr, TILE: constexpr, MULTIPLIES: constexpr, REAL: constexpr,
) -> None:  # fmt: skip
    """A tile of v."""
    _, b, s, h, live = rows
    n = tl.arange(0, TILE)[None, :]
    values = _load(_heads(x, b, s, h), n, live[:, None] & (n < WIDTH))
    y, kept = _places(y, rows, slots, pages)
    _store(y, n, values, kept & (n < WIDTH), _gain(scale, MULTIPLIES, REAL) if scale is not None else None)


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
    Q_HEADS: constexpr, Q_ROWS: constexpr, Q_REST: constexpr,
    K_HEADS: constexpr, K_ROWS: constexpr, K_REST: constexpr,
    V_ROWS: constexpr, V_WIDTH: constexpr, V_TILE: constexpr,
    WIDTH: constexpr, START: constexpr, PAIRS: constexpr, HALF: constexpr,
    NORM: constexpr, NORM_OFFSET: constexpr, MULTIPLIES: constexpr,
    READ_ADJACENT: constexpr, WRITE_ADJACENT: constexpr, REAL: constexpr,
    FAST_SINE: constexpr, EARLY: constexpr,
) -> None:  # fmt: skip
    """Along the grid's second axis, programs go through chunks of tokens; along the first, through the tiles
    of q, k and v. A norm over the token has a tile for each."""
    tile, first = tl.program_id(0), tl.program_id(1).to(tl.uint32) * chunk
    run, pages = (first, tl.minimum(chunk, tokens - first), seq, seq_inverse), (page, page_inverse, capacity)
    strides = table_b, table_s, table_h, table_c
    tables = cos, sin, second_cos, second_sin, strides, rows, frequencies, magnitude, conjugate
    places = positions, pair_axis, position_axis, position_b, position_s
    shared = pages, tables, places, tl.full((1,), eps, REAL), (ahead, tokens, seq, seq_inverse)
    wait_then_release(EARLY, True)
    if tile < first_k:
        if Q_ROWS:
            _turn(
                _rows(tile, run, Q_HEADS, Q_ROWS, Q_ROWS if NORM == "token" else Q_HEADS),
                (q, q_b, q_s, q_h, q_c), (q_out, q_out_b, q_out_s, q_out_h, q_out_c),
                q_weight, q_scale, None, *shared, Q_HEADS, WIDTH, START, PAIRS, HALF, Q_REST,
                axes, NORM, NORM_OFFSET, MULTIPLIES, READ_ADJACENT, WRITE_ADJACENT, REAL, FAST_SINE,
            )  # fmt: skip
    elif tile < first_v:
        if K_ROWS:
            _turn(
                _rows(tile - first_k, run, K_HEADS, K_ROWS, K_ROWS if NORM == "token" else K_HEADS),
                (k, k_b, k_s, k_h, k_c), (k_out, k_out_b, k_out_s, k_out_h, k_out_c),
                k_weight, k_scale, slots, *shared, K_HEADS, WIDTH, START, PAIRS, HALF, K_REST,
                axes, NORM, NORM_OFFSET, MULTIPLIES, READ_ADJACENT, WRITE_ADJACENT, REAL, FAST_SINE,
            )  # fmt: skip
    elif V_ROWS:
        _move(
            _rows(tile - first_v, run, K_HEADS, V_ROWS, K_HEADS),
            (v, v_b, v_s, v_h, v_c), (v_out, v_out_b, v_out_s, v_out_h, v_out_c),
            v_scale, slots, pages, V_WIDTH, V_TILE, MULTIPLIES, REAL,
        )  # fmt: skip
