"""Checks on what callers and config files hand us. Each raises a ValueError that names the argument."""

import math
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike, NDArray


def whole(name: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def even(name: str, value: object) -> int:
    number = whole(name, value, least=2)
    if number % 2:
        raise ValueError(f"{name} must be even, not {number}")
    return number


def finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def positive(name: str, value: object) -> float:
    number = finite(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be positive, not {value!r}")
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
