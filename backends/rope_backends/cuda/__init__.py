"""Our CUDA kernel, for use in your own models. docs/kernels.md describes the functions."""

import torch

from rope_backends._frequencies import pack_frequencies
from rope_backends._functions import public_functions
from rope_backends._fused_function import FusedFunctions
from rope_backends.cuda._build import extension as _extension

__all__ = ["apply_rotary", "pack_frequencies", "rotate", "rotate_", "rotate_fused", "rotate_fused_"]


rotate_, rotate = public_functions("cuda", lambda: _extension().launch)
_fused_functions = FusedFunctions("cuda", _extension)
rotate_fused_, rotate_fused = _fused_functions.rotate_fused_, _fused_functions.rotate_fused


def apply_rotary(
    x1: torch.Tensor,
    x2: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    out1: torch.Tensor,
    out2: torch.Tensor,
    conj: bool,
) -> None:
    """flash-attention's old entry point: (out1, out2) = (x1·cos − x2·sin, x1·sin + x2·cos).

    The inputs broadcast to the outputs' shape, any strides will do, and out1 and out2 may be x1 and x2.
    """
    _extension().apply_rotary(x1, x2, cos, sin, out1, out2, conj)
