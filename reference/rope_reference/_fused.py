"""What serving engines fuse with the rotation: a norm, fp8 and the paged store."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rope_reference._arguments import finite, positive, reals
from rope_reference._bound import FP8, FP8_LARGEST, group_peaks, power_of_two_above, ulp
from rope_reference._norm import Norm
from rope_reference._tables import head_vectors


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float,
    offset: float = 0.0,
    over: Literal["head", "token"] = "head",
    bias: ArrayLike | None = None,
    centred: bool = False,
) -> NDArray[np.float64]:
    """x ÷ √(mean x² + eps) × (weight + offset) + bias, for [batch, seq, heads, head_dim].

    Weight and bias are [head_dim]; or [heads·head_dim] where one mean is taken over all of a token's heads.
    With `centred` it is LayerNorm: x first loses its mean.
    """
    values = head_vectors("x", x)
    result: NDArray[np.float64] = _norm(over, eps, centred).normed(np, values).value
    if weight is not None:
        result = result * (_per_channel("weight", weight, values, over) + finite("offset", offset))
    return result if bias is None else result + _per_channel("bias", bias, values, over)


def rms_norm_backward(
    gradient: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float,
    offset: float = 0.0,
    over: Literal["head", "token"] = "head",
    centred: bool = False,
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """From the gradient of `rms_norm`'s result, those of x, of the weight and of the bias."""
    norm, values, given = _norm(over, eps, centred), head_vectors("x", x), head_vectors("gradient", gradient)
    if given.shape != values.shape:
        raise ValueError(f"gradient must have the shape of x, {values.shape}, not {given.shape}")
    weights = (
        1.0 if weight is None else _per_channel("weight", weight, values, over) + finite("offset", offset)
    )
    normed, rows = norm.normed(np, values), (0, 1) if over == "token" else (0, 1, 2)
    return (
        norm.input_gradient(normed, given * weights),
        (given * normed.value).sum(rows).ravel(),
        given.sum(rows).ravel(),
    )


def _norm(over: str, eps: float, centred: bool) -> Norm:
    if over not in ("head", "token"):
        raise ValueError(f"over must be 'head' or 'token', not {over!r}")
    return Norm(over, positive("eps", eps), centred)


def _per_channel(name: str, given: ArrayLike, x: NDArray[np.float64], over: str) -> NDArray[np.float64]:
    numbers, shape = reals(name, given), x.shape[2 if over == "token" else 3 :]
    if numbers.shape != (np.prod(shape),):
        raise ValueError(f"{name} must hold {np.prod(shape)} numbers, not shape {numbers.shape}")
    return numbers.reshape(shape)


def quantize_fp8(x: ArrayLike, scale: float, *, multiply: bool = False) -> NDArray[np.float64]:
    """The float8_e4m3fn nearest to x ÷ scale, or to x × scale. It saturates at ±448, and keeps a NaN."""
    values, scale = reals("x", x), positive("scale", scale)
    return _nearest_fp8(values * scale if multiply else values / scale)


def quantize_fp8_groups(
    x: ArrayLike, group: int | None = None, *, floor: float = 1e-10, power_of_two: bool = False
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The codes x ÷ s, and for each `group` channels the scale s = max(max |x|, floor) ÷ 448, in float32.

    With no `group` there is one scale for each head. With `power_of_two`, s is rounded up to one.
    """
    values = head_vectors("x", x)
    group = values.shape[-1] if group is None else group
    if not isinstance(group, int) or group < 1 or values.shape[-1] % group:
        raise ValueError(f"group must be a count of channels that divides {values.shape[-1]}, not {group!r}")
    scales = np.maximum(group_peaks(np, abs(values), group), positive("floor", floor)) / FP8_LARGEST
    scales = power_of_two_above(np, scales) if power_of_two else scales.astype(np.float32).astype(np.float64)
    return _nearest_fp8(values / scales.repeat(group, -1)), scales


def _nearest_fp8(values: NDArray[np.float64]) -> NDArray[np.float64]:
    scaled = np.clip(values, -FP8_LARGEST, FP8_LARGEST)
    step = ulp(np, np.atleast_1d(abs(scaled)), FP8).reshape(scaled.shape)
    return np.asarray(np.round(scaled / step) * step)  # ties go to even


def paged_store(cache: ArrayLike, x: ArrayLike, slots: ArrayLike) -> NDArray[np.float64]:
    """A copy of the [pages, page, heads, width] cache, with x's tokens at their slots. −1 stores nothing."""
    result, values, places = reals("cache", cache).copy(), head_vectors("x", x), np.ravel(slots)
    if result.ndim != 4 or result.shape[2:] != values.shape[2:]:
        raise ValueError(f"cache must be [pages, page, *{list(values.shape[2:])}], not shape {result.shape}")
    count, stored = result.shape[0] * result.shape[1], places != -1
    if places.dtype.kind not in "iu" or len(places) != values.shape[0] * values.shape[1]:
        raise ValueError("slots must hold one integer for each token")
    if ((places < -1) | (places >= count)).any() or len(set(places[stored])) < stored.sum():
        raise ValueError(f"slots must be -1, or all different and below {count}")
    tokens = values.reshape(len(places), *values.shape[2:])
    result[np.divmod(places[stored], result.shape[1])] = tokens[stored]
    return result
