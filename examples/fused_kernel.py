"""A norm, RoPE and a cache store in plain torch: rope-bench verify -b examples/fused_kernel.py:fused"""

import torch
from torch import Tensor

import rope_bench


@rope_bench.kernel(order="thd")  # q, k and v: [tokens, heads, head_dim]
def fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    k_cache: Tensor,  # [pages, page, k_heads, head_dim]
    v_cache: Tensor,
    slots: Tensor,
) -> Tensor:
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, dim=-1)
    pairs = cos.shape[-1]

    def normed_and_rotated(x: Tensor, weight: Tensor) -> Tensor:
        y = x.float() * torch.rsqrt(x.float().square().mean(dim=-1, keepdim=True) + eps) * weight
        a, b, rest = y[..., :pairs], y[..., pairs : 2 * pairs], y[..., 2 * pairs :]
        return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], dim=-1).to(x.dtype)

    stored, page = slots >= 0, k_cache.shape[1]  # a slot of -1 is padding
    place = slots[stored] // page, slots[stored] % page
    k_cache[place], v_cache[place] = normed_and_rotated(k, k_weight)[stored], v[stored]
    return normed_and_rotated(q, q_weight)
