"""Frequencies and magnitude for each of transformers' rope types, and for two of our own."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rope_reference._arguments import divisors, even, finite, positive, whole

Scaled: TypeAlias = tuple[NDArray[np.float64], float]


def ladder(base: float, width: int) -> NDArray[np.float64]:
    """base^(-2j/width) for each of the width/2 pairs."""
    return np.power(positive("base", base), -np.arange(0, even("width", width), 2) / width)


def scaled_frequencies(
    rotary_dim: int, rope_parameters: Mapping[str, Any], *, max_position_embeddings: int, seq_len: int | None
) -> Scaled:
    """(inv_freq, magnitude). `seq_len` is the largest position plus one; None means a short sequence."""
    rope_type = rope_parameters.get("rope_type", "default")
    if not isinstance(rope_type, str) or rope_type not in _ROPE_TYPES:
        raise ValueError(f"unknown rope_type {rope_type!r}; the known ones are {', '.join(_ROPE_TYPES)}")
    request = _Request(
        width=even("rotary_dim", rotary_dim),
        parameters=rope_parameters,
        context=whole("max_position_embeddings", max_position_embeddings),
        length=0 if seq_len is None else seq_len,
    )
    return _ROPE_TYPES[rope_type](request)


def yarn_pair(turns: float, width: int, base: float, context: float) -> float:
    """The fractional index of the pair that makes this many turns over the context."""
    return width * math.log(context / (turns * math.tau)) / (2 * math.log(base))


@dataclass(frozen=True)
class _Request:
    width: int
    parameters: Mapping[str, Any]
    context: int
    length: int

    def has(self, key: str) -> bool:
        return self.parameters.get(key) is not None

    def required(self, key: str) -> Any:
        if not self.has(key):
            raise ValueError(f"rope_type {self.parameters.get('rope_type', 'default')!r} needs {key}")
        return self.parameters[key]

    def number(self, key: str, default: float | None = None) -> float:
        return positive(key, self.required(key)) if default is None or self.has(key) else default

    def nonzero(self, key: str, default: float) -> float:
        """For the keys where transformers reads a zero as "not given"."""
        return self.number(key) if self.parameters.get(key) else default

    @property
    def unscaled(self) -> NDArray[np.float64]:
        return ladder(self.number("rope_theta"), self.width)

    @property
    def original_context(self) -> float:
        return self.number("original_max_position_embeddings", self.context)


def _default(request: _Request) -> Scaled:
    return request.unscaled, 1.0


def _linear(request: _Request) -> Scaled:
    return request.unscaled / request.number("factor"), 1.0


def _dynamic(request: _Request) -> Scaled:
    growth = 1 + request.number("factor") * max(request.length - request.context, 0) / request.context
    # A lone pair has frequency 1 under any base.
    exponent = request.width / (request.width - 2) if request.width > 2 else 0
    return ladder(request.number("rope_theta") * growth**exponent, request.width), 1.0


def _yarn(request: _Request) -> Scaled:
    base, context = request.number("rope_theta"), request.original_context
    if base == 1:
        raise ValueError("rope_type 'yarn' needs a rope_theta other than 1")
    factor = request.number("factor", request.context / context)
    low = yarn_pair(request.nonzero("beta_fast", 32), request.width, base, context)
    high = yarn_pair(request.nonzero("beta_slow", 1), request.width, base, context)
    if request.parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, request.width - 1)
    slowed = np.clip((np.arange(request.width // 2) - low) / (high - low or 0.001), 0, 1)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = request.nonzero("mscale", 0), request.nonzero("mscale_all_dim", 0)
    magnitude = request.number("attention_factor", gain(above) / gain(below) if above and below else gain(1))
    return request.unscaled * (1 - slowed + slowed / factor), magnitude


def _longrope(request: _Request) -> Scaled:
    context = request.original_context
    if context <= 1:
        raise ValueError(f"original_max_position_embeddings must be above 1, not {context:g}")
    short, long = (
        divisors(key, request.required(key), request.width // 2) for key in ("short_factor", "long_factor")
    )
    factor = request.number("factor", request.context / context)
    magnitude = request.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), context)))
    if request.length > context:
        return request.unscaled / long, request.number("long_mscale", magnitude)
    return request.unscaled / short, request.number("short_mscale", magnitude)


def _llama3(request: _Request) -> Scaled:
    low, high = request.number("low_freq_factor"), request.number("high_freq_factor")
    if high < low:
        raise ValueError(f"high_freq_factor ({high:g}) must be at least low_freq_factor ({low:g})")
    turns = request.original_context * request.unscaled / math.tau
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns >= low).astype(np.float64)
    return request.unscaled * (kept + (1 - kept) / request.number("factor")), 1.0


def _proportional(request: _Request) -> Scaled:
    share = finite("partial_rotary_factor", request.parameters.get("partial_rotary_factor", 1))
    if not 0 <= share <= 1:
        raise ValueError(f"partial_rotary_factor must lie between 0 and 1, not {share:g}")
    inv_freq = request.unscaled / request.number("factor", 1)
    inv_freq[int(share * request.width // 2) :] = 0
    return inv_freq, 1.0


def _axial(request: _Request) -> Scaled:
    if request.width % 4:
        raise ValueError(f"rope_type 'axial' needs a rotary_dim divisible by 4, not {request.width}")
    return np.tile(ladder(request.number("rope_theta"), request.width // 2), 2), 1.0


def _per_axis(request: _Request) -> Scaled:
    """Each axis descends a ladder of its own, over its own count of channels."""
    widths = [even("each of axis_dims", width) for width in request.required("axis_dims")]
    if sum(widths) != request.width:
        raise ValueError(f"axis_dims {widths} must add up to the {request.width} rotated channels")
    bases = request.parameters.get("axis_bases", [request.number("rope_theta")] * len(widths))
    factors = request.parameters.get("axis_factors", [1] * len(widths))
    if not len(bases) == len(factors) == len(widths):
        raise ValueError(f"axis_bases and axis_factors must hold a number for each of the {len(widths)} axes")
    ladders = [
        ladder(base, width) / positive("each of axis_factors", factor)
        for base, width, factor in zip(bases, widths, factors, strict=True)
    ]
    if not request.parameters.get("axes_alternate"):
        return np.concatenate(ladders), 1.0
    if len(set(widths)) > 1:
        raise ValueError(f"axes that alternate must be equally wide, not {widths}")
    return np.stack(ladders, axis=1).ravel(), 1.0


def _factors(request: _Request) -> Scaled:
    """As ggml's freq_factors: a divisor for each pair."""
    factors = divisors("freq_factors", request.required("freq_factors"), request.width // 2)
    return request.unscaled / factors, request.number("attention_factor", 1)


_ROPE_TYPES: dict[str, Callable[[_Request], Scaled]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
    "axial": _axial,
    "per-axis": _per_axis,
    "factors": _factors,
}
