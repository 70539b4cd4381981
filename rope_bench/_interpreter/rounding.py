"""Correctly rounded conversions and fused multiply-add, in NumPy. bfloat16 is held as uint16 bits."""

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

_BFLOAT16_NAN = np.uint16(0x7FFF)


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bfloat16(values: Array, *, toward_zero: bool = False) -> Array:
    """Round any real array once: to nearest with ties to even, or toward zero."""
    if values.dtype != np.float32:
        # A long double holds every 64-bit integer.
        exact = values if values.dtype.kind == "f" else values.astype(np.longdouble)
        truncated = truncate(exact, np.float32)
        # Marking inexact values in the last bit keeps the second rounding from seeing a false tie.
        values = (truncated.view(np.uint32) | (truncated != exact)).view(np.float32)
    bits = values.view(np.uint32)
    if not toward_zero:
        bits = bits + (0x7FFF + ((bits >> 16) & 1))
    return np.where(np.isnan(values), _BFLOAT16_NAN, (bits >> 16).astype(np.uint16))


def truncate(values: Array, dtype: DTypeLike) -> Array:
    """Convert to a NumPy float type, rounding toward zero."""
    nearest = values.astype(dtype)
    return np.where(np.abs(nearest) > np.abs(values), np.nextafter(nearest, np.zeros_like(nearest)), nearest)


def multiply_add(x: Array, y: Array, z: Array) -> Array:
    """x * y + z in float64, such that converting it to the inputs' type rounds only once."""
    if z.dtype == np.float64:
        return np.asarray(_libm_fma()(x, y, z))
    product = x.astype(np.float64) * y  # Exact: at most 48 bits.
    total = product + z
    # Knuth's two-sum gives what the addition lost; an inexact total then moves to its odd neighbour.
    z_part = total - product
    lost = (product - (total - z_part)) + (z - z_part)
    move = np.isfinite(total) & (lost != 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(move, np.nextafter(total, np.copysign(np.inf, lost)), total)


@functools.cache
def _libm_fma() -> Any:
    fma = ctypes.CDLL("libm.so.6").fma
    fma.restype, fma.argtypes = ctypes.c_double, [ctypes.c_double] * 3
    return np.vectorize(fma, otypes=[np.float64])
