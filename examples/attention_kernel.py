"""An append and flash-style attention in Triton.

rope-bench verify -b examples/attention_kernel.py:attend -s attention
"""

import torch
import triton
import triton.language as tl

import rope_bench

TOKENS, PLACES = 16, 64  # in a tile


@triton.jit
def heads_at(x, step, row, token, head, channel):
    """The addresses of one head of several tokens."""
    first = row.to(tl.int64) * step[0] + token.to(tl.int64) * step[1] + head.to(tl.int64) * step[2]
    return x + first[:, None] + channel[None, :] * step[3]


@triton.jit
def rotated(x, step, row, token, head, real, position, cos, sin, DIM: tl.constexpr):
    channel = tl.arange(0, DIM)
    own = tl.load(heads_at(x, step, row, token, head, channel), real[:, None], 0.0)
    partner = tl.load(heads_at(x, step, row, token, head, channel ^ (DIM // 2)), real[:, None], 0.0)
    entry = position[:, None] * (DIM // 2) + channel[None, :] % (DIM // 2)
    c, s = tl.load(cos + entry, real[:, None], 0.0), tl.load(sin + entry, real[:, None], 0.0)
    s = tl.where(channel[None, :] < DIM // 2, -s.to(tl.float32), s.to(tl.float32))
    return (own.to(tl.float32) * c.to(tl.float32) + partner.to(tl.float32) * s).to(own.dtype)


@triton.jit
def append(k, v, keys, values, steps, lengths, cos, sin, seq, DIM: tl.constexpr, TOKENS: tl.constexpr):
    row, head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    channel, real, place = tl.arange(0, DIM), token < seq, tl.load(lengths + row) + token
    key = rotated(k, steps[0], row, token, head, real, place, cos, sin, DIM)
    value = tl.load(heads_at(v, steps[1], row, token, head, channel), real[:, None])
    tl.store(heads_at(keys, steps[2], row, place, head, channel), key, real[:, None])
    tl.store(heads_at(values, steps[3], row, place, head, channel), value, real[:, None])


@triton.jit
def attention(
    q, out, keys, values, steps, lengths, cos, sin, seq, group, causal, scale,
    DIM: tl.constexpr, TOKENS: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    row, head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    channel, real, length = tl.arange(0, DIM), token < seq, tl.load(lengths + row)
    query = rotated(q, steps[0], row, token, head, real, length + token, cos, sin, DIM)
    last = length + tl.where(real & (causal != 0), token, seq - 1)
    top, total = tl.full([TOKENS], float("-inf"), tl.float32), tl.zeros([TOKENS], tl.float32)
    output = tl.zeros([TOKENS, DIM], tl.float32)
    for first in range(0, length + seq, PLACES):
        place = first + tl.arange(0, PLACES)
        held = place[:, None] < length + seq
        key = tl.load(heads_at(keys, steps[2], row, place, head // group, channel), held, 0.0)
        value = tl.load(heads_at(values, steps[3], row, place, head // group, channel), held, 0.0)
        scores = tl.dot(query, tl.trans(key)) * scale
        scores = tl.where(place[None, :] <= last[:, None], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        top, total = higher, total * fade + tl.sum(weights, 1)
        output = output * fade[:, None] + tl.dot(weights.to(value.dtype), value)
    output = (output / total[:, None]).to(query.dtype)
    tl.store(heads_at(out, steps[1], row, token, head, channel), output, real[:, None])


@rope_bench.kernel(
    attends=True,
    dtypes=["float16", "bfloat16"],
    partial=False,
    assumes=["dense-tables", "dense-positions"],
    when=lambda case: case.head_dim in (32, 64, 128) and not case.v_dim,
)
def attend(q, k, v, k_cache, v_cache, cache_seqlens, cos, sin, causal, softmax_scale):
    (batch, seq, heads, dim), k_heads = q.shape, k.shape[2]
    out, tiles, rest = torch.empty_like(q), triton.cdiv(seq, TOKENS), (cache_seqlens, cos, sin, seq)
    tensors = (k, v, k_cache, v_cache)
    append[batch, k_heads, tiles](*tensors, tuple(x.stride() for x in tensors), *rest, dim, TOKENS)
    tensors, settings = (q, out, k_cache, v_cache), (heads // k_heads, int(causal), softmax_scale)
    attention[batch, heads, tiles](
        *tensors, tuple(x.stride() for x in tensors), *rest, *settings, dim, TOKENS, PLACES
    )
    return out
