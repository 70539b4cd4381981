"""The float64 oracle for rotary position embedding."""

from rope_reference._attention import append_to_cache, attention
from rope_reference._fused import paged_store, quantize_fp8, quantize_fp8_groups, rms_norm, rms_norm_backward
from rope_reference._rope import Rope
from rope_reference._tables import (
    batched_rotary_position_embedding,
    complex_mul,
    fused_partial_rope,
    rotate,
    rotate_transpose,
)

__all__ = [
    "Rope",
    "append_to_cache",
    "attention",
    "batched_rotary_position_embedding",
    "complex_mul",
    "fused_partial_rope",
    "paged_store",
    "quantize_fp8",
    "quantize_fp8_groups",
    "rms_norm",
    "rms_norm_backward",
    "rotate",
    "rotate_transpose",
]
