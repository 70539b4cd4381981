"""What the fused kernel and its backward pass share: a tile of [tokens, heads, channels], and its factors.

A tile's heads share their token's factors. A tensor is a pointer and four strides, and offsets are int64.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from rope_backends.triton._pieces import divided, factors, pair_positions, prefetch


@dataclass(frozen=True)
class Form:
    """What is compiled in for q, k or v, as a model has one of each. A tile's sizes are powers of two."""

    heads: int
    width: int
    tile_tokens: int
    tile_heads: int
    tile_pairs: int
    tile_tail: int  # for the pairs beyond those; 0 if there are none
    tile_rest: int  # for the channels outside the span; 0 if they need not move
    start: int
    pairs: int
    unit: int  # the elements in which the strides of batch, token and head count
    table_unit: int
    norm: str
    norm_offset: float
    multiplies: bool
    read_adjacent: bool
    write_adjacent: bool
    shares: bool  # the heads of a tile share weights and factors through shared memory, or each loads its own


@triton.jit
def find_tile(number: tensor, chunk: tl.tuple, F: constexpr) -> tl.tuple:
    """token, b and s as [tokens], and h as [1, heads, 1]; then which tokens and which heads exist."""
    first, count, seq, seq_inverse = chunk
    TILES_A_TOKEN: constexpr = (F.heads + F.tile_heads - 1) // F.tile_heads
    number = number.to(tl.uint32)
    in_chunk = number // TILES_A_TOKEN * F.tile_tokens + tl.arange(0, F.tile_tokens)
    h = number % TILES_A_TOKEN * F.tile_heads + tl.arange(0, F.tile_heads)[None, :, None]
    b, s = divided(first + in_chunk, seq, seq_inverse)
    has_token = in_chunk < count
    live = has_token[:, None, None] & (h < F.heads)
    return first + in_chunk, b.to(tl.int64), s.to(tl.int64), h.to(tl.int64), has_token, live


@triton.jit
def head_addresses(x: tl.tuple, b: tensor, s: tensor, h: tensor, UNIT: constexpr) -> tl.tuple:
    """Each head's address, and the stride between its channels. UNIT shows the compiler their alignment."""
    return x[0] + ((b * x[1] + s * x[2])[:, None, None] + h * x[3]) * UNIT, x[4]


@triton.jit
def channels(COUNT: constexpr) -> tensor:
    return tl.arange(0, COUNT)[None, None, :]


@triton.jit
def load(x: tl.tuple, channel: tensor, mask: tensor) -> tensor:
    return tl.load(x[0] + channel.to(tl.int64) * x[1], mask, 0)


@triton.jit
def look_ahead(x: tl.tuple, tile: tl.tuple, ahead: tl.tuple, F: constexpr) -> None:
    """Prefetches the same heads of a later token, as too few programs fit to hide two loads in a row."""
    token, _, _, h, _, live = tile
    distance, tokens, seq, seq_inverse = ahead
    FIRST: constexpr = 0 if F.tile_rest else F.start
    COUNT: constexpr = F.width if F.tile_rest else 2 * F.pairs
    STEP: constexpr = 512 // x[0].dtype.element_ty.primitive_bitwidth
    b, s = divided(token + distance, seq, seq_inverse)
    n = channels(triton.next_power_of_2(triton.cdiv(COUNT, STEP))) * STEP
    heads, stride = head_addresses(x, b.to(tl.int64), s.to(tl.int64), h, F.unit)
    prefetch(
        heads + (FIRST + n).to(tl.int64) * stride,
        live & (token + distance < tokens)[:, None, None] & (n < COUNT),
    )


@triton.jit
def _outside(F: constexpr) -> tuple[tensor, tensor]:
    """The channels outside the span, and which of them exist."""
    n = channels(F.tile_rest)
    if F.start == 0:
        channel = n + 2 * F.pairs
    elif F.start + 2 * F.pairs == F.width:
        channel = n
    else:
        channel = n + tl.where(n < F.start, 0, 2 * F.pairs)
    return channel, n < F.width - 2 * F.pairs


@triton.jit
def _load_pairs(
    x: tl.tuple, live: tensor, FIRST: constexpr, COUNT: constexpr, ADJACENT: constexpr, F: constexpr
) -> tuple[tensor, tensor]:
    """The first and the second channel of COUNT pairs."""
    if ADJACENT:
        n = 2 * FIRST + channels(2 * COUNT)
        both = load(x, F.start + n, live & (n < 2 * F.pairs))
        u, v = both.reshape(both.shape[0], both.shape[1], COUNT, 2).split()
    else:
        j = FIRST + channels(COUNT)
        u = load(x, F.start + j, live & (j < F.pairs))
        v = load(x, F.start + F.pairs + j, live & (j < F.pairs))
    return u, v


@triton.jit
def load_head(x: tl.tuple, live: tensor, ADJACENT: constexpr, F: constexpr) -> tl.tuple:
    """In up to five pieces: u and v of the pairs, u and v of their tail, and what lies outside the span."""
    head: tl.tuple = _load_pairs(x, live, 0, F.tile_pairs, ADJACENT, F)
    if F.tile_tail:
        head += _load_pairs(x, live, F.tile_pairs, F.tile_tail, ADJACENT, F)
    if F.tile_rest:
        channel, exists = _outside(F)
        head += (load(x, channel, live & exists),)
    return head


@triton.jit
def load_weights(weight: tensor, h: tensor, live: tensor, F: constexpr) -> tl.tuple:
    """In the pieces of `load_head`."""
    if F.norm == "token":
        weights = load_head((weight + h * F.width, 1), h < F.heads, F.read_adjacent, F)
    elif not F.shares:
        weights = load_head((weight + tl.zeros(live.shape, tl.int32), 1), live, F.read_adjacent, F)
    else:
        weights = load_head((weight, 1), True, F.read_adjacent, F)
    return weights


@triton.jit
def widened(head: tl.tuple, REAL: constexpr) -> tl.tuple:
    wide: tl.tuple = ()
    for i in tl.static_range(len(head)):
        wide += (head[i].to(REAL),)
    return wide


@triton.jit
def weighted(head: tl.tuple, weights: tl.tuple, F: constexpr) -> tl.tuple:
    """x · (weight + offset), or x if there are no weights."""
    result: tl.tuple = ()
    for i in tl.static_range(len(head)):
        x = head[i]
        if weights is not None:
            gain = weights[i].to(x.dtype)
            if F.norm_offset != 0:
                gain += tl.full((1,), F.norm_offset, x.dtype)
            x *= gain
        result += (x,)
    return result


@triton.jit
def products(x: tl.tuple, y: tl.tuple, earlier: tl.tuple, F: constexpr) -> tl.tuple:
    """The terms of the sum of x·y, added to the earlier ones if there are any. No threads trade them yet."""
    terms: tl.tuple = (x[0] * y[0] + x[1] * y[1],)
    if F.tile_tail:
        terms += (x[2] * y[2] + x[3] * y[3],)
    if F.tile_rest:
        terms += (x[len(x) - 1] * y[len(x) - 1],)
    added: tl.tuple = ()
    for i in tl.static_range(len(terms)):
        added += (terms[i] + earlier[i] if len(earlier) else terms[i],)
    return added


@triton.jit
def mean_of(terms: tl.tuple, F: constexpr) -> tensor:
    """Over each head, or over each token."""
    total = tl.sum(terms[0], 2, keep_dims=True)
    for i in tl.static_range(1, len(terms)):
        total += tl.sum(terms[i], 2, keep_dims=True)
    if F.norm == "token":
        total = tl.sum(total, 1, keep_dims=True) / F.heads
    return total / F.width


@triton.jit
def store(
    y: tl.tuple, channel: tensor, values: tensor, mask: tensor, gain: tensor, ONE_RUN: constexpr = True
) -> None:
    channel = channel.to(tl.int64)
    if gain is not None:
        values = (values.to(gain.dtype) * gain).to(tl.float32)  # the cast to fp8 saturates
        if ONE_RUN and channel.shape[2] > 8:
            # For wider stores than the loads, the threads would first have to trade elements.
            channel = tl.max_contiguous(channel, [1, 1, 8])
    tl.store(y[0] + channel * y[1], values.to(y[0].dtype.element_ty), mask)


@triton.jit
def _store_pairs(
    y: tl.tuple, u: tensor, v: tensor, kept: tensor, gain: tensor,
    FIRST: constexpr, ADJACENT: constexpr, F: constexpr,
) -> None:  # fmt: skip
    if ADJACENT:
        n = 2 * FIRST + channels(2 * u.shape[2])
        store(y, F.start + n, tl.interleave(u, v), kept & (n < 2 * F.pairs), gain)
    else:
        j = FIRST + channels(u.shape[2])
        store(y, F.start + j, u, kept & (j < F.pairs), gain)
        store(y, F.start + F.pairs + j, v, kept & (j < F.pairs), gain)


@triton.jit
def store_head(
    y: tl.tuple, head: tl.tuple, kept: tensor, gain: tensor, ADJACENT: constexpr, F: constexpr
) -> None:
    """From the pieces of `load_head`. With a gain, as fp8."""
    _store_pairs(y, head[0], head[1], kept, gain, 0, ADJACENT, F)
    if F.tile_tail:
        _store_pairs(y, head[2], head[3], kept, gain, F.tile_pairs, ADJACENT, F)
    if F.tile_rest:
        channel, exists = _outside(F)
        store(y, channel, head[len(head) - 1], kept & exists, gain, False)


@triton.jit
def tile_positions(tile: tl.tuple, places: tl.tuple, j: tensor, F: constexpr, AXES: constexpr) -> tl.tuple:
    """[tokens, 1, 1 or pairs]: the position of each pair j, and whether it has one."""
    _, b, s, _, has_token, _ = tile
    positions, pair_axis, position_axis, position_b, position_s = places
    at = b * position_b + s * position_s
    if pair_axis is None:  # as a column, it would be loaded once for each element of a vector
        position = s if positions is None else tl.load(positions + at, has_token, 0)
        position, valid = position[:, None, None], has_token[:, None, None]
    else:
        at, valid = at[:, None, None], has_token[:, None, None]
        position, valid = pair_positions(positions, pair_axis, at, s, valid, j, F.pairs, AXES, position_axis)
    return j, position, valid


@triton.jit
def tile_factors(
    tile: tl.tuple, positions: tl.tuple, tables: tl.tuple, F: constexpr, REAL: constexpr, FAST_SINE: constexpr
) -> tl.tuple:
    """[tokens, 1 or heads, pairs]: the cosine and sine for a pair's first result, then for its second."""
    _, b, _, h, _, live = tile
    j, position, valid = positions
    cos, sin, second_cos, second_sin, strides, rows, frequencies, magnitude, conjugate = tables
    row = b[:, None, None] * strides[0] + position * strides[1]
    if strides[2] is not None:
        row += h * strides[2]
        valid &= live
    elif not F.shares:
        row += tl.zeros(h.shape, h.dtype)
        valid &= live
    index = row * F.table_unit + j.to(tl.int64) * strides[3]
    source = index, position, valid, j, F.pairs, rows, magnitude, conjugate
    c1, s1 = factors(cos, sin, frequencies, *source, REAL, FAST_SINE)
    c2, s2 = (c1, s1) if second_cos is None else factors(second_cos, second_sin, None, *source, REAL, False)
    return c1, s1, c2, s2
