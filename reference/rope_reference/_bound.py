"""The pass rule: the worst-case rounding error of a contract. reference/bound.md derives it.

`xp` is numpy or torch, and every array is float64. Much is done in place, as a new array costs more than
the arithmetic that fills it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rope_reference._pairs import Array, Factors

Arithmetic: TypeAlias = Literal["wide", "native"]
Angles: TypeAlias = Literal["exact", "float32", "fast"]
Frequencies: TypeAlias = Literal["given", "made", "scaled"]
NormRounding: TypeAlias = Literal["once", "after-weight", "each"]

FP8, FP8_LARGEST = "float8_e4m3fn", 448.0
EXACT_ANGLE_ERROR = 2.0**-20


class Format(NamedTuple):
    precision: int
    min_exponent: int
    underflow: float  # what one operation may lose near zero

    @property
    def roundoff(self) -> float:
        return 2.0**-self.precision


FORMATS = {
    # Hardware keeps float16's subnormals, but may flush those of the other types.
    FP8: Format(4, -6, 2.0**-10),
    "float16": Format(11, -14, 2.0**-25),
    "bfloat16": Format(8, -126, 2.0**-126),
    "float32": Format(24, -126, 2.0**-126),
    "float64": Format(53, -1022, 2.0**-1022),
}


def arithmetic_dtype(dtype: str, arithmetic: Arithmetic) -> str:
    return dtype if arithmetic == "native" or dtype == "float64" else "float32"


def binade(xp: ModuleType, value: Array, dtype: str, in_place: bool = False) -> Array:
    """The power of two below a value's size, or else the least normal number of `dtype`."""
    # With its sign and its mantissa cleared, a float64 is that power.
    bits = value.view(xp.int64)
    power = xp.bitwise_and(bits, 0x7FF << 52, out=bits if in_place else None).view(xp.float64)
    return xp.clip(power, 2.0 ** FORMATS[dtype].min_exponent, None, out=power)


def ulp(xp: ModuleType, size: Array, dtype: str) -> Array:
    """The spacing of `dtype` at a size."""
    spacing = binade(xp, size, dtype)
    spacing *= 2 * FORMATS[dtype].roundoff
    return spacing


def stored(xp: ModuleType, size: Array, error: Array, dtype: str) -> Array:
    """The error of a value of that size, once it is rounded to the nearest of `dtype`."""
    total = binade(xp, size + error, dtype, in_place=True)
    total *= FORMATS[dtype].roundoff
    total += error
    return total


def scaled_error(xp: ModuleType, size: Array, carried: Array, gain: Array, dtype: str) -> Array:
    """The error in a value × gain before its cast to fp8. It may be rounded to `dtype` on both sides."""
    error = stored(xp, size, carried, dtype) * gain
    error = error + 4 * FORMATS["float32"].roundoff * (size * gain + error)
    return stored(xp, size * gain, error, dtype)


def group_peaks(xp: ModuleType, size: Array, group: int) -> Array:
    """The largest of each `group` channels."""
    return xp.amax(size.reshape(*size.shape[:-1], size.shape[-1] // group, group), -1)


def power_of_two_above(xp: ModuleType, value: Array) -> Array:
    """The least that is not below a positive value."""
    below = binade(xp, xp.clip(value, 0, None), "float64")
    return xp.where(below < value, 2 * below, below)


def scale_interval(
    xp: ModuleType, size: Array, carried: Array, group: int, floor: float, dtype: str
) -> tuple[Array, Array]:
    """Each group's least and largest scale, before any rounding. y may be rounded to `dtype` first."""
    error, slack = stored(xp, size, carried, dtype), 4 * FORMATS["float32"].roundoff
    low, high = (xp.clip(group_peaks(xp, ends, group), floor, None) for ends in (size - error, size + error))
    return low * (1 - slack) / FP8_LARGEST, high * (1 + slack) / FP8_LARGEST


def fp8_gap(xp: ModuleType, exact: Array, got: Array) -> Array:
    """How far `exact` lies from the nearest value that rounds to `got`, which is an fp8 value."""
    size, toward = abs(got), exact * xp.where(xp.signbit(got), -1.0, 1.0)
    above = xp.where(size == FP8_LARGEST, math.inf, size + ulp(xp, size, FP8) / 2)
    # Below a power of two the steps are half as long.
    below = size - ulp(xp, size * (1 - 2.0**-10), FP8) / 2
    return xp.clip(xp.maximum(toward - above, below - toward), 0, None)


@dataclass(frozen=True)
class Rounding:
    """How one kernel may round on one case."""

    dtype: str
    arithmetic: str  # the dtype of the products and the sum
    table_dtype: str | None  # None: the kernel makes its own angles
    magnitude: float

    def element_errors(
        self, u: Array, v: Array, factors: Factors, angle_error: Array, carried: Sequence[Array] | None = None
    ) -> tuple[Array, Array]:
        """The largest error in each pair's two outputs before the store. `carried` is that of u and of v."""
        u, v = (abs(u), abs(v)) if carried is None else (abs(u) + carried[0], abs(v) + carried[1])
        cos, sin, second_cos, second_sin = (abs(factor) for factor in factors)
        of_inputs = self._of_inputs(u + v, angle_error)
        first = self._error(_weighted_sum(u, cos, v, sin), of_inputs, cos + sin)
        second = self._error(_weighted_sum(u, second_sin, v, second_cos), of_inputs, second_cos + second_sin)
        if carried is None:
            return first, second
        return (
            first + carried[0] * cos + carried[1] * sin,
            second + carried[0] * second_sin + carried[1] * second_cos,
        )

    def length_and_bound(
        self, xp: ModuleType, u: Array, v: Array, carried: Array = None
    ) -> tuple[Array, Array]:
        """A turned pair's length, and its largest error at any angle. `carried` is that of (u, v)'s own."""
        gain, length, inputs = abs(self.magnitude), xp.hypot(u, v), abs(u)
        if gain != 1:
            length *= gain
        inputs += abs(v)
        error = self._error(1.0 * length, self._of_inputs(inputs, EXACT_ANGLE_ERROR), math.sqrt(2) * gain)
        error = stored(xp, length if carried is None else length + gain * carried, error, self.dtype)
        error *= math.sqrt(2)
        return length, error if carried is None else error + gain * carried

    def _of_inputs(self, inputs: Array, angle_error: Array) -> Array:
        """The part of the error that grows with |u| + |v|. It overwrites `inputs`."""
        inputs *= abs(self.magnitude) * angle_error + FORMATS[self.arithmetic].underflow
        return inputs

    def _error(self, products: Array, of_inputs: Array, factors: Array) -> Array:
        """It overwrites `products`."""
        arithmetic = FORMATS[self.arithmetic]
        exact_factors = self.table_dtype and FORMATS[self.table_dtype].precision <= arithmetic.precision
        roundings = 2 + (0 if exact_factors else 1) + (0 if self.magnitude == 1 else 2)
        error = products
        # The oracle's own two float64 roundings count only against float64 kernels.
        error *= roundings * arithmetic.roundoff + 2 * FORMATS["float64"].roundoff
        error += of_inputs
        error += (3 + factors) * arithmetic.underflow
        return error


def _weighted_sum(u: Array, u_weight: Array, v: Array, v_weight: Array) -> Array:
    total = u * u_weight
    total += v * v_weight
    return total


class AngleError(NamedTuple):
    """δ = floor + |position| × slope for each pair; the slope counts from `free_until` on."""

    floor: float
    slope: Array
    free_until: Array

    def at(self, positions: Array) -> Array:
        distance = abs(positions)
        return self.floor + distance * self.slope * (distance > self.free_until)


def angle_error(
    inv_freq: NDArray[np.float64],
    *,
    dtype: str,
    angles: Angles,
    frequencies: Frequencies,
    blended: bool = False,
) -> AngleError:
    """What a contract allows an angle to be off by.

    `frequencies` says whether the kernel is given them, makes them, or makes and scales them.
    `blended` says that a frequency of 1 may come out of a weighted sum, and so be inexact.
    """
    size = np.abs(inv_freq)
    moving = size > 0
    weight = np.full(size.shape, 4.0)
    if frequencies != "given":
        weight += 2 * np.abs(np.log(np.where(moving, size, 1.0))) + 2 * np.arange(size.size)
    reach = np.maximum(size, np.concatenate([size[:1], size[:-1]])) if frequencies == "scaled" else size
    slope, never_free = reach * weight * moving, np.zeros(size.shape)
    if angles == "exact":
        if dtype == "float64":
            return AngleError(2.0**-49, 2.0**-52 * slope, never_free)
        return AngleError(EXACT_ANGLE_ERROR, 0 * slope, never_free)
    exact_product = (size == 1) & (angles == "float32" and not blended)
    return AngleError(EXACT_ANGLE_ERROR, 2.0**-24 * slope, np.where(exact_product, 2.0**24, 0.0))
