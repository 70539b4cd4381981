"""flash-attention's offsets wrap at 32 bits.

Needs flash-attention's ops/triton/rotary.py on PYTHONPATH, Triton, and 9 GB of address space. No GPU.
Prints -1, -1, 1, where all three should be -1.
"""

import contextlib
import os

os.environ["TRITON_INTERPRET"] = "1"

import rotary
import torch

torch.cuda.device = lambda index: contextlib.nullcontext()  # there is no GPU
torch.library.wrap_triton = lambda kernel: kernel
memory = torch.empty(2**32 + 2**26, dtype=torch.float16)  # its pages stay untouched
x = memory.as_strided((3, 1, 1, 2), (2**30 + 2**24, 2, 2, 1), 2**31).fill_(1)
rotary.apply_rotary(x, torch.zeros(1, 1), torch.ones(1, 1), inplace=True)  # a quarter turn
print(x[:, 0, 0, 0])  # -1, -1, 1; all three should be -1
