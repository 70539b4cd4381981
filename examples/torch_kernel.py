"""A PyTorch kernel that makes its own angles: rope-bench verify -b examples/torch_kernel.py:rope"""

import torch

import rope_bench


@rope_bench.kernel(angles="exact", backward=True)
def rope(x: torch.Tensor, positions: torch.Tensor, inv_freq: torch.Tensor) -> torch.Tensor:
    pairs = len(inv_freq)
    angles = positions[:, :, None, None] * inv_freq  # in float64, so exact at any position
    cos, sin = angles.cos().float(), angles.sin().float()
    u, v, rest = x[..., :pairs].float(), x[..., pairs : 2 * pairs].float(), x[..., 2 * pairs :]
    return torch.cat([(u * cos - v * sin).to(x.dtype), (u * sin + v * cos).to(x.dtype), rest], dim=-1)
