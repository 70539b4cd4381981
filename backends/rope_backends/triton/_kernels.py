"""RoPE on [batch, seq, heads, head_dim]. A pair (u, v) becomes (u*c - v*s, u*s + v*c).

Sizes and strides are not specialised on, so that one compiled kernel serves every shape. Offsets are int64.
"""

import triton
import triton.language as tl
from triton.language import constexpr, int32, int64, tensor

_ANY_VALUE = [
    *("tokens", "seq", "heads", "k_heads", "head_dim", "start", "pairs", "rows", "axes", "magnitude"),
    *("conjugate", "read_adjacent", "write_adjacent", "copies", "position_axis", "position_b", "position_s"),
    *(f"{name}_{axis}" for name in ("q", "k", "q_out", "k_out", "x", "y", "table") for axis in "bshc"),
]
_ANY_ALIGNMENT = ["x", "y", "cos", "sin", "second_cos", "second_sin"]


@triton.jit
def _cos_sin(phase: tensor) -> tuple[tensor, tensor]:
    """Of an angle in units of 2^-32 turn."""
    # To the nearest half turn, which only flips signs. Taylor's series does the rest to 6e-8.
    x = ((phase << 1) >> 1).to(tl.float32) * (3.141592653589793 / 2**31)
    sign, xx = tl.where((phase ^ (phase << 1)) < 0, -1.0, 1.0), x * x
    sin = 1 + xx * (-1 / 6 + xx * (1 / 120 + xx * (-1 / 5040 + xx * (1 / 362880 - xx * (1 / 39916800)))))
    tail = 1 / 40320 + xx * (-1 / 3628800 + xx * (1 / 479001600))
    return sign * (1 + xx * (-1 / 2 + xx * (1 / 24 + xx * (-1 / 720 + xx * tail)))), sign * x * sin


@triton.jit
def _positions(
    positions: tensor, pair_axis: tensor, offset: tensor, s: tensor, live: tensor, j: tensor,
    pairs: int32, axes: int32, position_axis: int64,
) -> tuple[tensor, tensor]:  # fmt: skip
    """[rows, 1 or pairs]: each pair's position, and whether it has one."""
    if positions is None:
        position = s
    elif pair_axis is None:
        position = tl.load(positions + offset, live, 0)
    else:
        axis = tl.load(pair_axis + j, j < pairs, 0)
        live = live & (axis >= 0) & (axis < axes)
        position = tl.load(positions + offset + axis * position_axis, live, 0)
    return position, live


@triton.jit
def _factors(
    cos: tensor, sin: tensor, frequencies: tensor, index: tensor, position: tensor, live: tensor, j: tensor,
    pairs: int32, rows: int64, magnitude: tensor, conjugate: int32, REAL: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """[rows, pairs]. A position outside the table gives NaN, and reads nothing."""
    if frequencies is None:
        inside = live & (j < pairs) & (position >= 0) & (position < rows)
        c = tl.load(cos + index, inside, float("nan")).to(REAL)
        s = tl.load(sin + index, inside, float("nan")).to(REAL)
    else:
        # A frequency is a 64-bit fraction of a turn, so the wrapping product is the exact phase.
        phase = position * tl.load(frequencies + j, j < pairs, 0)
        if REAL.is_fp64():
            rest = tl.load(frequencies + pairs + j, j < pairs, 0).to(REAL, bitcast=True)
            angle = (phase.to(REAL) + position.to(REAL) * rest) * tl.full(
                (1,), 3.141592653589793 / 2**63, REAL
            )
            c, s = tl.cos(angle), tl.sin(angle)
        else:
            c, s = _cos_sin((phase >> 32).to(tl.int32))
        scale = tl.where(live, tl.full((1,), magnitude, REAL), float("nan"))
        c, s = c * scale, s * scale
    return c, tl.where(conjugate != 0, -s, s)


@triton.jit(do_not_specialize=_ANY_VALUE, do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def general(
    x: tensor, x_b: int64, x_s: int64, x_h: int64, x_c: int64,
    y: tensor, y_b: int64, y_s: int64, y_h: int64, y_c: int64,
    cos: tensor, sin: tensor, second_cos: tensor, second_sin: tensor,
    table_b: int64, table_s: int64, table_h: int64, table_c: int64, rows: int64,
    positions: tensor, position_axis: int64, position_b: int64, position_s: int64, axes: int32,
    frequencies: tensor, pair_axis: tensor, magnitude: tl.float64, conjugate: int32,
    tokens: int64, seq: int64, heads: int64, head_dim: int32, start: int32, pairs: int32,
    read_adjacent: int32, write_adjacent: int32, copies: int32,
    REAL: constexpr, ROWS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    """One tensor, with any strides and source of factors. A program takes ROWS heads of up to 2 × WIDTH."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    j = tl.arange(0, WIDTH)[None, :]
    b, s, h, live = row // heads // seq, row // heads % seq, row % heads, row < tokens * heads
    x += b * x_b + s * x_s + h * x_h
    y += b * y_b + s * y_s + h * y_h
    position, valid = _positions(
        positions, pair_axis, b * position_b + s * position_s, s, live, j, pairs, axes, position_axis
    )
    index = b * table_b + position * table_s + h * table_h + j * table_c
    c1, s1 = _factors(
        cos, sin, frequencies, index, position, valid, j, pairs, rows, magnitude, conjugate, REAL
    )
    c2, s2 = c1, s1
    if second_cos is not None:
        c2, s2 = _factors(
            second_cos, second_sin, None, index, position, valid, j, pairs, rows, magnitude, conjugate, REAL
        )
    inside = live & (j < pairs)
    first = start + j * (1 + read_adjacent)
    u = tl.load(x + first * x_c, inside).to(REAL)
    v = tl.load(x + (first + tl.where(read_adjacent != 0, 1, pairs)) * x_c, inside).to(REAL)
    tl.debug_barrier()  # in place, a pair may be written where another is read
    first = start + j * (1 + write_adjacent)
    tl.store(y + first * y_c, u * c1 - v * s1, inside)
    tl.store(y + (first + tl.where(write_adjacent != 0, 1, pairs)) * y_c, u * s2 + v * c2, inside)
    if copies != 0:
        channel = tl.arange(0, 2 * WIDTH)[None, :]
        outside = live & (channel < head_dim) & ((channel < start) | (channel >= start + 2 * pairs))
        tl.store(y + channel * y_c, tl.load(x + channel * x_c, outside), outside)


@triton.jit
def _load_pairs(
    span: tensor, live: tensor, pairs: int32, ADJACENT: constexpr, PAIRS: constexpr
) -> tuple[tensor, tensor]:
    if ADJACENT:
        channel = tl.arange(0, 2 * PAIRS)[None, None, :]
        both = tl.load(span + channel, live & (channel < 2 * pairs))
        u, v = tl.split(tl.reshape(both, (both.shape[0], both.shape[1], PAIRS, 2)))
    else:
        j = tl.arange(0, PAIRS)[None, None, :]
        u = tl.load(span + j, live & (j < pairs))
        v = tl.load(span + pairs + j, live & (j < pairs))
    return u, v


@triton.jit
def _store_pairs(
    span: tensor, first: tensor, second: tensor, live: tensor, pairs: int32, ADJACENT: constexpr
) -> None:
    first, second = first.to(span.dtype.element_ty), second.to(span.dtype.element_ty)
    if ADJACENT:
        channel = tl.arange(0, 2 * first.shape[2])[None, None, :]
        tl.store(span + channel, tl.interleave(first, second), live & (channel < 2 * pairs))
    else:
        j = tl.arange(0, first.shape[2])[None, None, :]
        tl.store(span + j, first, live & (j < pairs))
        tl.store(span + pairs + j, second, live & (j < pairs))


@triton.jit(do_not_specialize=_ANY_VALUE)
def fast(
    q: tensor, q_b: int64, q_s: int64, q_h: int64,
    q_out: tensor, q_out_b: int64, q_out_s: int64, q_out_h: int64,
    k: tensor, k_b: int64, k_s: int64, k_h: int64,
    k_out: tensor, k_out_b: int64, k_out_s: int64, k_out_h: int64,
    cos: tensor, sin: tensor, table_b: int64, table_s: int64, rows: int64,
    positions: tensor, position_axis: int64, position_b: int64, position_s: int64, axes: int32,
    frequencies: tensor, pair_axis: tensor, magnitude: tl.float64, conjugate: int32,
    tokens: int32, seq: int32, heads: int32, k_heads: int32, head_dim: int32, start: int32, pairs: int32,
    READ_ADJACENT: constexpr, WRITE_ADJACENT: constexpr, REAL: constexpr, VECTOR: constexpr,
    TOKENS: constexpr, HEADS: constexpr, PAIRS: constexpr, COPIED: constexpr,
) -> None:  # fmt: skip
    """Unit channel stride, and one set of factors a token. Strides and widths count 16-byte vectors, which
    tells the compiler that all is aligned. A program takes TOKENS tokens and HEADS heads, of q and on into k.
    """
    head_blocks = tl.cdiv(heads + k_heads, HEADS)
    token = (tl.program_id(0) // head_blocks * TOKENS + tl.arange(0, TOKENS))[:, None, None]
    h = (tl.program_id(0) % head_blocks * HEADS + tl.arange(0, HEADS))[None, :, None]
    b, s, live = (token // seq).to(tl.int64), (token % seq).to(tl.int64), token < tokens
    head_dim, start, pairs = head_dim * VECTOR, start * VECTOR, pairs * VECTOR
    in_q, h_k = h < heads, h - heads
    x = tl.where(
        in_q, q + (b * q_b + s * q_s + h * q_h) * VECTOR, k + (b * k_b + s * k_s + h_k * k_h) * VECTOR
    )
    y_q = q_out + (b * q_out_b + s * q_out_s + h * q_out_h) * VECTOR
    y = tl.where(in_q, y_q, k_out + (b * k_out_b + s * k_out_s + h_k * k_out_h) * VECTOR)
    x, y, used = tl.multiple_of(x, [16, 16, 16]), tl.multiple_of(y, [16, 16, 16]), live & (h_k < k_heads)
    # The data's loads go out first, so that the factors are found while they are in flight.
    u, v = _load_pairs(x + start, used, pairs, READ_ADJACENT, PAIRS)
    j = tl.arange(0, PAIRS)[None, None, :]
    position, valid = _positions(
        positions, pair_axis, b * position_b + s * position_s, s, live, j, pairs, axes, position_axis
    )
    index = (b * table_b + position * table_s) * VECTOR + j
    c, sine = _factors(
        cos, sin, frequencies, index, position, valid, j, pairs, rows, magnitude, conjugate, REAL
    )
    u, v = u.to(REAL), v.to(REAL)
    if READ_ADJACENT != WRITE_ADJACENT:
        tl.debug_barrier()  # in place, a pair is written where another is read
    _store_pairs(y + start, u * c - v * sine, u * sine + v * c, used, pairs, WRITE_ADJACENT)
    if COPIED:
        channel = tl.arange(0, COPIED)[None, None, :]
        outside = used & (channel < head_dim) & ((channel < start) | (channel >= start + 2 * pairs))
        tl.store(y + channel, tl.load(x + channel, outside), outside)
