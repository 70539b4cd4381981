"""Liger's backward pass overwrites the incoming gradient.

Needs liger-kernel and Triton. No GPU. Prints the gradient as 1, -1. It was 1, 1 before the backward pass.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
from liger_kernel.ops.rope import LigerRopeFunction

q, k, g = (torch.ones(1, 1, 1, 2) for _ in range(3))
out, _ = LigerRopeFunction.apply(q.requires_grad_() * 1, k, torch.zeros(1, 1, 2), torch.ones(1, 1, 2))
out.backward(g)
print(g)
