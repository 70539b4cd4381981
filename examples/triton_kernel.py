"""A Triton kernel, which needs no GPU to be checked: rope-bench verify -b examples/triton_kernel.py:rope"""

import torch
import triton
import triton.language as tl

import rope_bench


@triton.jit
def _rotate(x, cos, sin, seq, heads, pairs, by_batch, by_seq, by_head, by_channel, tokens,
            TOKENS: tl.constexpr, PAIRS: tl.constexpr):  # fmt: skip
    """One program turns one head of TOKENS tokens, in place."""
    program = tl.program_id(0).to(tl.int64)  # offsets can pass 2^31
    token = (program // heads * TOKENS + tl.arange(0, TOKENS))[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    mask = (token < tokens) & (pair < pairs)
    c = tl.load(cos + token % seq * pairs + pair, mask).to(tl.float32)
    s = tl.load(sin + token % seq * pairs + pair, mask).to(tl.float32)
    first = x + token // seq * by_batch + token % seq * by_seq + program % heads * by_head + pair * by_channel
    second = first + pairs * by_channel
    u, v = tl.load(first, mask).to(tl.float32), tl.load(second, mask).to(tl.float32)
    tl.store(first, u * c - v * s, mask)
    tl.store(second, u * s + v * c, mask)


@rope_bench.kernel(inplace=True, assumes=["dense-tables"])
def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    batch, seq, heads, _ = x.shape
    pairs, tokens = cos.shape[1], batch * seq
    if x.numel():
        grid = (triton.cdiv(tokens, 32) * heads,)
        _rotate[grid](x, cos, sin, seq, heads, pairs, *x.stride(), tokens, 32, triton.next_power_of_2(pairs))
