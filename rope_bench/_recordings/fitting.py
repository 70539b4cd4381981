"""Which RoPE made a dump. Its span comes from the pairs' lengths, and its frequencies from their angles."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rope_bench._recordings.dump import Dump
from rope_bench._recordings.judging import passes, turns_of
from rope_bench._stages.rotation.probes.ladders import (
    TOO_NOISY,
    USUAL_BASES,
    USUAL_FACTORS,
    Angles,
    Ladder,
    Values,
    ladder_of,
    likely_scalings,
    unwrapped,
    wrapped,
)
from rope_bench._stages.rotation.probes.spans import Span, spans_of
from rope_bench._stages.stage import dtype_name
from rope_reference._bound import FORMATS
from rope_reference._layer import Layer
from rope_reference._scaling import ladder
from rope_reference._sections import pair_axes

_PLAIN_BASE = 10000.0
_COMMONEST_BASES = (1e4, 5e5, 1e6, 1e5, 5e4)
_STILL = 1e-30  # the frequency of a pair that does not turn
_NEAREST_TOKENS = 12
_DRIFT = 1e-4
_FARTHEST_SHIFT = 2**20  # further out, float32 angles are too loose to confirm a guess


@dataclass(frozen=True, eq=False)
class Fit:
    layer: Layer
    keys: dict[str, Any]  # a config's rope_parameters; empty if none give these frequencies
    angles: Angles  # as measured
    shift: int = 0  # what must be added to the positions
    has_rivals: bool = False  # other keys fit as well
    open_axes: Sequence[int] = ()  # the pairs that could follow another position axis
    holds: bool = True  # if not, it is only the closest
    rounded_to: str = ""  # the format that holds all its frequencies, which no formula would give
    is_rough: bool = False  # its frequencies are right only as far as the rounded values show them

    def applied_to(self, dump: Dump) -> Dump:
        error = 4 * FORMATS[dtype_name(dump.dtype)].roundoff if self.is_rough else 0.0
        return replace(dump, positions=dump.positions + self.shift, angle_error=error, known_dtype=dump.dtype)


def plain_layer(head_dim: int, span: Span, **changes: Any) -> Layer:
    settings: dict[str, Any] = {"rope_parameters": ladder_of(span.rotary_dim, _PLAIN_BASE).keys} | changes
    return Layer(
        heads=1, k_heads=1, head_dim=head_dim, max_position_embeddings=1, **span._asdict(), **settings
    )


def by_factors(omega: Values, magnitude: float) -> dict[str, Any]:
    """The rope_parameters for any frequencies."""
    factors = ladder(_PLAIN_BASE, 2 * len(omega)) / np.maximum(omega, _STILL)
    keys = {"rope_type": "factors", "rope_theta": _PLAIN_BASE, "freq_factors": factors.tolist()}
    return keys | {"attention_factor": magnitude}


def fit(excerpt: Dump) -> Fit | None:
    """None if no pairs keep their lengths."""
    spans = spans_of(*excerpt.values, dtype_name(excerpt.dtype))
    head_dim = excerpt.before.shape[-1]
    # Of the widths that slow pairs leave open, models have the round ones.
    spans.sort(key=lambda span: (-math.gcd(span.rotary_start, 8), span.rotary_dim))
    narrowest = (next((s for s in spans if s.rotary_dim % step == 0), None) for step in (16, 8, 4, 2))
    whole = (span for span in spans if span.rotary_start + span.rotary_dim == head_dim)
    tried = list(dict.fromkeys(filter(None, (*whole, *narrowest))))[:5]
    fitters = [_Fitter(excerpt, span, conjugate) for conjugate in (False, True) for span in tried]
    fitters.sort(key=lambda fitter: fitter.pace < 0)
    keyed: list[Fit] = []
    for fitter in fitters:
        if fitter.pace < 0 and (keyed or fitter.has_neighbours):
            break
        for found in fitter.by_keys():
            if found.keys["rope_theta"] in _COMMONEST_BASES:
                return found
            keyed.append(found)
    if keyed:
        return min(
            keyed, key=lambda found: (_digits(base := found.keys["rope_theta"]), abs(math.log10(base) - 5))
        )
    if found_freely := next((found for fitter in fitters for found in fitter.freely()), None):
        return found_freely
    return fitters[0].closest() if fitters else None


def _likeliest_bases(fastest: Angles, width: int) -> list[float]:
    """A usual one, and the best to two and to three digits."""

    def frequencies(base: float) -> Values:
        return ladder(base, width)[: fastest.angle.shape[1]]

    bases = sorted(fastest.bases(frequencies), key=lambda base: -fastest.likelihood(frequencies(base)))
    return [
        next(base for base in bases if base in USUAL_BASES),
        *(float(f"{bases[0]:.{n}g}") for n in (2, 3)),
    ]


def _digits(base: float) -> int:
    return next(count for count in range(1, 18) if float(f"{base:.{count}g}") == base)


class _Fitter:
    def __init__(self, excerpt: Dump, span: Span, conjugate: bool) -> None:
        self.excerpt, self.width = excerpt, span.rotary_dim
        self.layer = plain_layer(excerpt.before.shape[-1], span, conjugate=conjugate)
        self.gain, self.slack = span.gain(*excerpt.values), 4 * FORMATS[dtype_name(excerpt.dtype)].roundoff
        self.slack = min(self.slack, self.slack / 4 + 2.0**-21)
        farthest = excerpt.positions.abs().amax(0, keepdim=True)
        turns = turns_of(replace(excerpt, positions=farthest), self.layer)
        by_axis = [
            replace(turns.angles, position=np.broadcast_to(axis[:, None], turns.miss.shape))
            for axis in excerpt.positions.flatten(1)[:, turns.token].double().numpy()
        ]
        self.angles, self.sections = by_axis[0], dict[str, Any]()
        self.open_axes: list[int] = []
        if not (excerpt.positions == excerpt.positions[0]).all():
            self._choose_axes(by_axis)
        self.rates = self.angles.rates(near=np.zeros(self.width // 2))
        # Steps from one position to the next show the direction. Without any, forwards is tried first.
        steps = self.angles.steps()
        self.has_neighbours = bool((steps.position == 1).any(0).all())
        turned = wrapped(steps.angle)[(steps.position == 1) & (steps.noise < TOO_NOISY)].sum()
        self.pace = float(turned) if self.has_neighbours else -1.0 if conjugate else 1.0

    def _choose_axes(self, by_axis: list[Angles]) -> None:
        still, pairs = np.zeros(self.width // 2), np.arange(self.width // 2)
        costs = np.stack([np.square(each.misses(each.rates(still))).sum(0) for each in by_axis])
        fitting = costs <= 1.15 * costs.min(0) + 0.05
        axes = costs.argmin(0)
        for counts in itertools.product(range(len(pairs) // 3 + 2), repeat=2) if len(by_axis) == 3 else ():
            turns = pair_axes("alternating", (len(pairs), *counts), len(pairs))
            if min(counts) > 1 and fitting[turns, pairs].all():
                axes, self.sections = turns, {"mrope_interleaved": True}
        if not self.sections:
            # A pair that turns too little to tell goes with its neighbour.
            for pair in pairs[1:]:
                axes[pair] = axes[pair - 1] if fitting[axes[pair - 1], pair] else axes[pair]
        self.open_axes = np.flatnonzero(fitting.sum(0) > 1).tolist()
        if self.sections or ((np.diff(axes) >= 0).all() and len(set(axes)) == len(by_axis)):
            self.sections["mrope_section"] = np.bincount(axes, minlength=len(by_axis)).tolist()
        order, sizes = zip(
            *((int(axis), len(list(run))) for axis, run in itertools.groupby(axes)), strict=True
        )
        order, sizes = (order, sizes) if len(order) > 1 else (order * 2, (1, len(pairs) - 1))
        self.layer = replace(self.layer, section_layout="blocked", sections=sizes, axis_order=order)
        positions = np.stack([each.position[:, 0] for each in by_axis])[axes].T
        self.angles = replace(self.angles, position=positions)

    def by_keys(self) -> Iterator[Fit]:
        """At the given positions, or else at those that all lie further on."""
        if found := self._keyed_at(self.angles, shift=0):
            yield found
        elif len(np.unique(self.angles.position)) > 1:
            first = (own := self.angles.in_order())[:1]
            since = Angles(own.angle - first.angle, own.noise + first.noise, own.position - first.position)
            if self._is_hopeless(since):
                return
            ladders = self._ladders(since)
            misses = wrapped(own.angle - own.position * ladders[0].omega)
            shifts = unwrapped(misses, np.broadcast_to(ladders[0].omega, misses.shape), own.noise)
            shift = round(float(np.median(shifts)))
            if 0 < abs(shift) <= _FARTHEST_SHIFT and since.fit(ladders[0].omega):
                angles = replace(self.angles, position=self.angles.position + shift)
                yield from filter(None, [self._keyed_at(angles, shift)])

    def _is_hopeless(self, angles: Angles) -> bool:
        """No keys fit where not even a free frequency for each pair does."""
        return self.has_neighbours and bool(angles.misses(angles.rates(0 * self.rates)).max() > 2)

    def _keyed_at(self, angles: Angles, shift: int) -> Fit | None:
        if self._is_hopeless(angles) or not angles.fit((ladders := self._ladders(angles))[0].omega):
            return None
        # Frequencies from a running product, as in ggml, drift as if the base were a little off.
        keys = ladders[0].keys
        base = float(f"{keys['rope_theta']:.3g}")
        if 0 < abs(keys["rope_theta"] / base - 1) < _DRIFT:
            rounder = ladder_of(self.width, base, **keys | {"rope_theta": base})
            found = replace(self._keyed([rounder, *ladders]), angles=angles, shift=shift)
            if passes(found.applied_to(self.excerpt), found.layer):
                return found
        return self._holding(replace(self._keyed(ladders), angles=angles, shift=shift))

    def freely(self) -> Iterator[Fit]:
        rates, distances = self.rates, np.abs(self.angles.position).max(0)
        if len(np.unique(self.angles.position[self.angles.position != 0])) == 1:
            rates = np.where(rates < 0, rates + math.tau / distances, rates)
        magnitude = 1.0 if math.isclose(self.gain, 1, rel_tol=self.slack) else self.gain
        layer = replace(self.layer, rope_parameters=by_factors(rates, magnitude))
        if found := self._holding(Fit(layer, {}, self.angles, open_axes=self.open_axes)):
            name = self._rounded_to(rates)
            yield replace(self.closest(), rounded_to=name) if name else found

    def _rounded_to(self, rates: Values) -> str:
        for name in ("bfloat16", "float16"):
            is_sharp = self.angles.doubts() < rates * FORMATS[name].roundoff / 2
            rounded = torch.tensor(rates).to(getattr(torch, name)).double().numpy()
            if is_sharp.sum() >= 4 and self.angles.cost(rounded) <= 2 * self.angles.cost(rates) + 0.05:
                return name
        return ""

    def closest(self) -> Fit:
        """What the nearest tokens follow, for the probes to say where the others leave it."""
        nearest = self.angles.in_order()[: _NEAREST_TOKENS * len(self.excerpt.positions[0])]
        ladders = self._ladders(nearest)
        found = replace(self._keyed(ladders), holds=False, has_rivals=False)
        return found if nearest.fit(ladders[0].omega) else replace(found, keys={})

    def _holding(self, found: Fit) -> Fit | None:
        both = found, replace(found, is_rough=True)
        return next((each for each in both if passes(each.applied_to(self.excerpt), each.layer)), None)

    def _ladders(self, angles: Angles) -> list[Ladder]:
        """Those that fit best, the plainest first."""
        few, unscaled = angles.thinned(), partial(ladder, width=self.width)
        ladders = [ladder_of(self.width, base) for base in USUAL_BASES]
        plainest = ladders[few.closest([each.omega for each in ladders])[0]]
        is_plain = self.has_neighbours and math.isclose(self.gain, 1, rel_tol=self.slack)
        if is_plain and angles.cost(plainest.omega) <= 1.2 * angles.cost(angles.rates(plainest.omega)) + 0.05:
            return [plainest]  # no search could do better
        ladders = [ladder_of(self.width, base) for base in few.bases(unscaled)]
        # A scaling leaves the fastest pairs alone, so they show its base.
        scaled = [*_COMMONEST_BASES]
        for count in dict.fromkeys((2, max(self.width // 8, 2))) if self.width >= 32 else ():
            scaled += _likeliest_bases(few[:, :count], self.width)
        for base in dict.fromkeys(scaled):
            ladders += likely_scalings(angles, base)
        if self.width < self.layer.head_dim or self.layer.pairing == "adjacent":
            ladders = [each for each in ladders if each.keys["rope_type"] != "proportional"]
        if self.layer.sections == (self.layer.head_dim / 4,) * 2:  # an image's rows and columns
            for base in few.bases(lambda base: np.tile(ladder(base, self.width // 2), 2)):
                ladders.append(ladder_of(self.width, base, rope_type="axial"))
        first = few[:, :1]
        if not first.fit(np.ones(1)):  # linear scaling slows even the first pair
            factors = [*USUAL_FACTORS, float(f"{1 / max(first.rates(np.zeros(1))[0], _STILL):.4g}")]
            factor = factors[first.closest([np.array([1 / factor]) for factor in factors])[0]]
            for base in few.bases(lambda base: unscaled(base) / factor):
                ladders.append(ladder_of(self.width, base, rope_type="linear", factor=factor))
        best = [ladders[place] for place in angles.thinned(64).closest([each.omega for each in ladders])]
        return sorted(
            best,
            key=lambda each: (
                not math.isclose(each.magnitude, self.gain, rel_tol=self.slack),
                each.keys["rope_theta"] not in USUAL_BASES,
                _digits(each.keys["rope_theta"]),
            ),
        )

    def _keyed(self, ladders: list[Ladder]) -> Fit:
        keys, omega, magnitude = ladders[0]
        parameters = keys
        if not math.isclose(magnitude, self.gain, rel_tol=self.slack):
            rounded = (float(f"{self.gain:.{digits}g}") for digits in range(1, 18))
            gain = next(each for each in rounded if math.isclose(each, self.gain, rel_tol=self.slack / 4))
            if keys["rope_type"] == "yarn":
                parameters = keys = keys | {"attention_factor": gain}
            else:
                parameters = by_factors(omega, gain)
        has_rivals = keys["rope_type"] != "default" and any(
            not np.allclose(other.omega, omega, rtol=0.01, atol=0) and other.magnitude == magnitude
            for other in ladders
        )
        layer = replace(self.layer, rope_parameters=parameters)
        keys = keys if keys["rope_type"] == "axial" else keys | self.sections
        return Fit(layer, keys, self.angles, has_rivals=has_rivals, open_axes=self.open_axes)
