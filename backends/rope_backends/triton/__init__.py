"""Our Triton kernel, for use in your own models. docs/kernels.md describes the functions."""

from rope_backends._frequencies import pack_frequencies
from rope_backends._functions import public_functions
from rope_backends._fused_function import FusedFunctions
from rope_backends.triton import _launch

__all__ = ["pack_frequencies", "rotate", "rotate_", "rotate_fused", "rotate_fused_"]

rotate_, rotate = public_functions("triton", lambda: _launch.launch)
_fused_functions = FusedFunctions("triton", lambda: _launch)
rotate_fused_, rotate_fused = _fused_functions.rotate_fused_, _fused_functions.rotate_fused
