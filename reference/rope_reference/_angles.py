"""position × frequency, reduced to one turn without losing the bits that a float64 product drops."""

import math
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from rope_reference._pairs import Array

_TWO_PI_DIGITS = 60
_TWO_PI = 6283185307179586476925286766559005768394338798750211641949889


def turn_fractions(inv_freq: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Each frequency in units of 2^-64 turn: the nearest whole number (wrapped), and what is left."""
    whole, rest = [], []
    for frequency in inv_freq.tolist():
        numerator, denominator = frequency.as_integer_ratio()
        numerator, denominator = numerator * 10**_TWO_PI_DIGITS << 64, denominator * _TWO_PI
        nearest = (2 * numerator + denominator) // (2 * denominator)
        whole.append((nearest + 2**63) % 2**64 - 2**63)
        rest.append((numerator - nearest * denominator) / denominator)
    return np.array(whole, dtype=np.int64), np.array(rest, dtype=np.float64)


def reduced_angles(xp: ModuleType, positions: Array, whole: Array, rest: Array) -> Array:
    """Angles in about [-π, π] for int64 positions that broadcast against `turn_fractions`.

    `xp` is numpy or torch. The int64 product wraps, which discards whole turns exactly.
    """
    phase = xp.asarray(positions * whole, dtype=xp.float64)
    phase += positions * rest
    phase *= math.tau / 2.0**64
    return phase
