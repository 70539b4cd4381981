"""Liger and FlashInfer refuse very many heads.

Needs liger-kernel, flashinfer-python and an NVIDIA GPU. Prints that both run with 64 heads, that Liger
raises "exceeds triton maximum tensor numel" with 1,100,001, and that FlashInfer raises
"invalid argument" with 65,536.
"""

import flashinfer
import torch
from liger_kernel.ops.rope import LigerRopeFunction

torch.set_default_device("cuda")


def liger(heads):
    q, table = torch.ones(1, heads, 1, 2), torch.ones(1, 1, 2)
    LigerRopeFunction.apply(q, q[:, :1].clone(), table, table)


def quantize(heads):
    q, at = torch.ones(1, heads, 64).bfloat16(), torch.zeros(1, dtype=torch.int64)
    flashinfer.rope.rope_quantize_fp8(q, q[:, :1].contiguous(), None, None, torch.ones(2, 64), at)


for call, heads in (liger, 64), (liger, 1_100_001), (quantize, 64), (quantize, 65536):
    try:
        call(heads)
        print(call.__name__, heads, "runs")
    except Exception as error:
        print(call.__name__, heads, "raises:", error)
