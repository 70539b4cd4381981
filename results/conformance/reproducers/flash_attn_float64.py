"""flash-attention's old CUDA kernel computes float64 in float32.

Needs the extension rotary_emb, built from a flash-attention of before August 2025, and an NVIDIA GPU.
Prints an error of about 3e-07, where float64 would give under 1e-15.
"""

import torch  # first, as the extension needs its libraries

# isort: split
import rotary_emb

u, v, angle, first, second = torch.randn(5, 4096, dtype=torch.float64, device="cuda")
rotary_emb.apply_rotary(u, v, angle.cos(), angle.sin(), first, second, False)
print((first - (u * angle.cos() - v * angle.sin())).abs().max())
