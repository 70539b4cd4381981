"""A norm, and the error that a kernel may have in it. reference/bound.md derives that.

`xp` is numpy or torch, and every array is float64 of shape [..., heads, head_dim].
"""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

from rope_reference._bound import FORMATS, NormRounding, arithmetic_dtype, stored
from rope_reference._pairs import Array

# Independent errors add up to no more than so many times the root of their squares, but once in 10²¹ sums.
_DEVIATIONS = 10


class Normed(NamedTuple):
    """x̂, which is x less any mean, times `reciprocal`. A kernel's may be off by relative·|x̂| + absolute."""

    value: Array
    reciprocal: Array
    relative: Array  # the reciprocal's error too
    absolute: Array


@dataclass(frozen=True)
class Norm:
    over: str  # "head" or "token"
    eps: float
    centred: bool = False
    # The rest is for the bound.
    dtype: str = "float64"
    rounding: NormRounding = "once"
    has_offset: bool = False

    def mean(self, x: Array) -> Array:
        means = x.mean(-1)[..., None]
        return means.mean(-2)[..., None] if self.over == "token" else means

    def width(self, x: Array) -> int:
        return int(x.shape[-1] * (x.shape[-2] if self.over == "token" else 1))

    def normed(self, xp: ModuleType, x: Array, carried: Array | None = None) -> Normed:
        """`carried` is the error of x, if an earlier stage has worked it out."""
        wide, width = FORMATS[arithmetic_dtype(self.dtype, "wide")], self.width(x)
        middle = self.mean(x) if self.centred else 0.0
        centred = x - middle if self.centred else x
        root = xp.sqrt(self.mean(centred * centred) + self.eps)
        relative, absolute = (width / 2 + 8) * wide.roundoff, wide.underflow
        if self.centred:
            # The variance may be taken as mean x² − (mean x)², whose two terms cancel.
            typical = self.mean(abs(x))
            terms = self.mean(x * x) + 2 * abs(middle) * typical
            least = xp.sqrt(xp.clip(root**2 - (width + 3) * wide.roundoff * terms, self.eps, None))
            relative = xp.maximum(root / least - 1, (width + 3) * wide.roundoff * terms / (2 * root**2))
            relative = relative + 8 * wide.roundoff
            absolute += ((width + 1) * typical + 4 * (abs(x) + abs(middle))) * wide.roundoff / least
        if carried is not None:
            if self.rounding != "once":
                carried = stored(xp, abs(x), carried, self.dtype)
            # The root is a length, so it moves by no more than the length of the errors.
            moved = xp.sqrt(self.mean(carried * carried))
            least = xp.clip(root - moved, math.sqrt(self.eps), None)
            relative = relative + moved / least
            absolute = absolute + (carried + (self.mean(carried) if self.centred else 0.0)) / least
        return Normed(centred / root, 1 / root, relative, absolute)

    def error_before_weights(self, xp: ModuleType, normed: Normed) -> Array:
        size = abs(normed.value)
        error = normed.relative * size + normed.absolute
        if self.rounding != "each":
            return error
        error = stored(xp, size, error, self.dtype)
        return error + FORMATS[self.dtype].roundoff * size if self.has_offset else error

    def error(self, xp: ModuleType, normed: Normed, weights: Array, biases: Array | None = None) -> Array:
        """In x̂ × weights + biases. The weights include the offset."""
        wide, product = FORMATS[arithmetic_dtype(self.dtype, "wide")], normed.value * weights
        error = self.error_before_weights(xp, normed) * abs(weights) + wide.underflow
        if self.rounding != "once":
            error = stored(xp, abs(product), error, self.dtype)
        if biases is None:
            return error
        error = error + 2 * wide.roundoff * (abs(product) + abs(biases))
        return error if self.rounding == "once" else stored(xp, abs(product + biases), error, self.dtype)

    def input_gradient(self, normed: Normed, weighted: Array) -> Array:
        """`weighted` is the gradient of the result, times the weights."""
        inner = weighted - normed.value * self.mean(weighted * normed.value)
        return normed.reciprocal * (inner - self.mean(weighted) if self.centred else inner)

    def _gradient_error(self, xp: ModuleType, gradient: Array, carried: Array) -> Array:
        return carried if self.rounding == "once" else stored(xp, abs(gradient), carried, self.dtype)

    def input_gradient_error(
        self, xp: ModuleType, normed: Normed, gradient: Array, carried: Array, weights: Array
    ) -> Array:
        """`carried` is the error of the result's gradient."""
        wide, sums = FORMATS[arithmetic_dtype(self.dtype, "wide")], self.width(gradient) + 2
        weighted, x, x_error = gradient * weights, abs(normed.value), self.error_before_weights(xp, normed)
        z = abs(weighted)
        z_error = self._gradient_error(xp, gradient, carried) * abs(weights) + 2 * wide.roundoff * z
        if self.rounding == "each":
            z_error = stored(xp, z, z_error, self.dtype) + (
                FORMATS[self.dtype].roundoff * z if self.has_offset else 0
            )
        dot = abs(self.mean(weighted * normed.value))
        dot_error = self.mean(z_error * (x + x_error) + z * x_error + sums * wide.roundoff * z * x)
        size, error = z + x * dot, z_error + x_error * (dot + dot_error) + x * dot_error
        if self.centred:
            size = size + abs(self.mean(weighted))
            error = error + self.mean(z_error + sums * wide.roundoff * z)
        # Autograd rounds each of the two terms to the input's dtype, if the input was widened twice.
        roundings = 8 * wide.roundoff + (FORMATS[self.dtype].roundoff if self.rounding == "each" else 0)
        error = normed.reciprocal * ((1 + normed.relative) * error + (normed.relative + roundings) * size)
        error = error + wide.underflow + (FORMATS[self.dtype].underflow * 2 if self.rounding == "each" else 0)
        if self.rounding == "once":
            return error
        return stored(xp, abs(self.input_gradient(normed, weighted)), error, self.dtype)

    def weight_terms(
        self, xp: ModuleType, normed: Normed, gradient: Array, carried: Array
    ) -> tuple[Array, Array]:
        """What each element adds to its weight's gradient, and the error in that."""
        terms, x_error = gradient * normed.value, self.error_before_weights(xp, normed)
        error = (
            self._gradient_error(xp, gradient, carried) * (abs(normed.value) + x_error)
            + abs(gradient) * x_error
        )
        return terms, stored(xp, abs(terms), error, self.dtype) if self.rounding == "each" else error

    def bias_terms(self, xp: ModuleType, gradient: Array, carried: Array) -> tuple[Array, Array]:
        return gradient, self._gradient_error(xp, gradient, carried)

    def sum_error(
        self,
        xp: ModuleType,
        count: int,
        sizes: Array,
        errors: Array,
        squared_errors: Array,
        independent: bool = True,
    ) -> Array:
        """Of `count` terms, in any order. The three arrays are sums over those terms.

        Terms that are `independent` have random signs. Others, such as copies of one row, get the worst case.
        """
        wide = FORMATS[arithmetic_dtype(self.dtype, "wide")]
        roundings: float = count
        if independent:
            roundings = min(count, _DEVIATIONS * math.sqrt(count))
            errors = xp.minimum(errors, _DEVIATIONS * xp.sqrt(squared_errors))
        return errors + (roundings + 2) * wide.roundoff * sizes + (count + 1) * wide.underflow
