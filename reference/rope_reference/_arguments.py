"""Checks on what callers and config files hand us. Each raises a ValueError that names the argument."""

import math
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

WIDEST_HEAD = 2**20


def _is_finite(value: object) -> bool:
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:  # an integer that no float holds
        return False


def whole(name: str, value: Any, *, least: int = 1, most: int | None = None) -> int:
    """Some writers of JSON spell 8192 as 8192.0."""
    if not _is_finite(value) or value % 1 or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if most and value > most:
        raise ValueError(f"{name} must be at most {most:,}, not {int(value):,}")
    return int(value)


def even(name: str, value: object) -> int:
    """A count of channels, for each of which memory is then allocated."""
    number = whole(name, value, least=2, most=WIDEST_HEAD)
    if number % 2:
        raise ValueError(f"{name} must be even, not {number}")
    return number


def finite(name: str, value: Any) -> float:
    if not _is_finite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def positive(name: str, value: object) -> float:
    number = finite(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be positive, not {value!r}")
    if not 1e-100 <= number <= 1e100:  # so that the products of a few stay finite
        raise ValueError(f"{name} must lie between 1e-100 and 1e100, not {number:g}")
    return number


def reals(name: str, values: ArrayLike) -> NDArray[np.float64]:
    array = np.asarray(values)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    return array.astype(np.float64, copy=False)


def divisors(name: str, values: ArrayLike, pairs: int) -> NDArray[np.float64]:
    array = reals(name, values)
    if array.shape != (pairs,):
        raise ValueError(f"{name} must hold {pairs} numbers, one for each pair, not shape {array.shape}")
    if not (array > 0).all():
        raise ValueError(f"{name} must hold positive numbers")
    return array
