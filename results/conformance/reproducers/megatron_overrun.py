"""Some of Megatron's autotune configs write past q.

Needs megatron-core 0.16.1 and Triton. No GPU.
Prints each config, and how many elements past q it changed: 256 for BLOCK_H=8.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
from megatron.core.fusions import fused_mla_yarn_rope_apply as mla

for config in list(mla.rotary_fwd_q_kernel.configs):
    mla.rotary_fwd_q_kernel.configs = [config]
    memory, table = torch.randn(64, 1, 12, 192), torch.randn(4, 1, 1, 64)
    before = memory.clone()
    mla.fused_apply_mla_rope_for_q(memory[:4], table.cos(), table.sin(), 128, 64)
    print(config.kwargs, int((memory[4:] != before[4:]).sum()))
