"""flash-attention's large launches are refused.

Needs flash-attention's ops/triton/rotary.py on PYTHONPATH, and an NVIDIA GPU.
Prints that the first two calls run, and that the last two raise "invalid argument".
"""

import rotary
import torch


def rotate(batch, seq):
    x, table = torch.ones(batch, seq, 1, 2, device="cuda"), torch.ones(seq, 1, device="cuda")
    return rotary.apply_rotary(x, 0 * table, table)


for shape in (65535, 1), (1, 524280), (65536, 1), (1, 524281):
    try:
        rotate(*shape)
        print(shape, "runs")
    except Exception as error:
        print(shape, "raises:", error)
