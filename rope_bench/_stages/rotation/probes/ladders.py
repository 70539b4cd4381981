"""Which frequencies give a set of measured angles: a search for the base, and the usual scalings.

An angle is known only within one turn, so each guess is tried against the angles themselves.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rope_reference._pairs import Array
from rope_reference._scaling import scaled_frequencies

Values: TypeAlias = NDArray[np.float64]
USUAL_BASES = tuple(lead * 10.0**power for power in range(2, 9) for lead in (1, 5, 2))
USUAL_FACTORS = (8.0, 4.0, 32.0, 2.0, 16.0, 40.0, 64.0, 128.0, 3.0, 6.0, 10.0, 1.5, 2.5)
_USUAL_CONTEXTS = (8192, 4096, 32768, 2048, 16384, 1024, 65536, 131072, 262144, 512, 256, 128, 64, 32)
_USUAL_RAMPS: tuple[dict[str, Any], ...] = (
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "yarn"},
    {"rope_type": "yarn", "truncate": False},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 1.0},
)
_LEAST_BASE, _LARGEST_BASE = 10.0, 1e11
_SCALINGS_KEPT = 48
TOO_NOISY = 0.5  # radians; such an angle could lose count of the turns


def wrapped(angle: Array) -> Array:
    return (angle + math.pi) % math.tau - math.pi


def unwrapped(angle: Values, rate: Values, noise: Values) -> Values:
    """For each row, the x with angle = x · rate: least squares, from the smallest rate up to lose no turn."""
    order = np.abs(rate).argsort(1)
    weight = np.where(noise < TOO_NOISY, noise**-2.0, 0)
    estimate, known = np.zeros(len(angle)), np.full(len(angle), 1e-300)
    for a, r, w in zip(*(np.take_along_axis(x, order, 1).T for x in (angle, rate, weight)), strict=True):
        known += w * r**2
        estimate += np.nan_to_num(w * r * wrapped(a - estimate * r) / known)
    return estimate


@dataclass(frozen=True)
class Angles:
    """[tokens, pairs]: how far each pair turned, how well that is known, and the position that drives it."""

    angle: Values
    noise: Values
    position: Values

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.angle[index], self.noise[index], self.position[index])

    def in_order(self) -> Self:
        return self[np.abs(self.position).max(1).argsort(kind="stable")]

    def thinned(self, count: int = 24) -> Self:
        """Near tokens show the fast pairs, and far ones the slow pairs."""
        total = len(self.angle)
        rows = np.concatenate([np.geomspace(1, total, count // 2), np.linspace(1, total, count // 2)])
        return self.in_order()[np.unique(rows.round().astype(int)) - 1]

    def steps(self) -> Self:
        """From each token to the next. They turn little, however far out the tokens are."""
        order = self.position.argsort(0, kind="stable")
        angle, noise, position = (np.take_along_axis(x, order, 0) for x in vars(self).values())
        return type(self)(np.diff(angle, axis=0), noise[1:] + noise[:-1], np.diff(position, axis=0))

    def misses(self, frequencies: Values) -> Values:
        """In units of the noise, for one row of frequencies or several. Angles may be float32."""
        due = self.position * frequencies[..., None, :]
        found: Values = np.abs(wrapped(self.angle - due)) / (self.noise + 2.0**-21 * np.abs(due))
        return found

    def fit(self, frequencies: Values) -> bool:
        return bool((self.misses(frequencies) <= 1).all())

    def cost(self, frequencies: Values) -> Array:
        return np.square(self.misses(frequencies)).sum((-2, -1))

    def closest(self, guesses: Sequence[Values]) -> list[int]:
        """The places of the guesses that fit about as well as the best one."""
        costs = self.cost(np.stack(guesses))
        return [int(place) for place in np.flatnonzero(costs <= 1.15 * costs.min() + 0.05)]

    def rates(self, near: Values) -> Values:
        """Each pair's own frequency. Of those that give the same angles, it is the closest to `near`."""
        misses = type(self)(self.angle - self.position * near, self.noise, self.position)
        steps = misses.steps()
        angle, noise, position = (
            np.concatenate([getattr(steps, name), getattr(misses, name)]).T for name in vars(self)
        )
        return near + unwrapped(angle, position, noise)

    def doubts(self) -> Values:
        """How far each pair's frequency may be off, unseen."""
        found: Values = 1 / np.maximum(np.abs(self.position) / self.noise, 1e-300).max(0)
        return found

    def likelihood(self, frequencies: Values, blur: Array = 0.0) -> Array:
        """Its logarithm, for frequencies that may be off by `blur`. An angle that misses costs little."""
        spread = np.minimum(np.hypot(self.noise, self.position * blur), 2.0)
        miss = wrapped(self.angle - self.position * frequencies[..., None, :]) / spread
        return np.log1p(math.sqrt(math.tau) / spread * np.exp(-(miss**2) / 2)).sum((-2, -1))

    def bases(self, frequencies: Callable[[float], Values]) -> list[float]:
        """The bases worth trying, the roundest first: the usual ones, and one found on ever finer grids."""
        grid = np.linspace(math.log(_LEAST_BASE), math.log(_LARGEST_BASE), 129)
        for _ in range(12):
            tried = np.stack([frequencies(math.exp(each)) for each in grid])
            best = grid[self.likelihood(tried, np.gradient(tried, axis=0)[:, None]).argmax()]
            grid = best + np.linspace(-2, 2, 17) * (grid[1] - grid[0])
        rounded = (float(f"{math.exp(best):.{digits}g}") for digits in range(1, 9))
        return list(dict.fromkeys([*USUAL_BASES, *rounded]))


class Ladder(NamedTuple):
    keys: dict[str, Any]  # as in a config's rope_parameters
    omega: Values
    magnitude: float


def ladder_of(width: int, base: float, **scaling: Any) -> Ladder:
    """For a scaling that does not depend on the length."""
    keys = {"rope_type": "default", "rope_theta": base} | scaling
    return Ladder(keys, *scaled_frequencies(width, keys, max_position_embeddings=1, seq_len=None))


@lru_cache(maxsize=32)
def _usual_ladders(width: int, base: float) -> list[Ladder]:
    scalings = [{"rope_type": "linear", "factor": factor} for factor in USUAL_FACTORS]
    scalings += [
        {**ramp, "factor": factor, "original_max_position_embeddings": context}
        for context, factor, ramp in itertools.product(_USUAL_CONTEXTS, USUAL_FACTORS, _USUAL_RAMPS)
    ]
    scalings += [{"rope_type": "proportional", "partial_rotary_factor": share} for share in (0.25, 0.5, 0.75)]
    return [ladder_of(width, base, **scaling) for scaling in scalings]


def likely_scalings(angles: Angles, base: float) -> list[Ladder]:
    """Those of the usual scalings that come closest, the commonest first."""
    ladders = _usual_ladders(2 * angles.angle.shape[1], base)
    costs = angles.thinned(6).cost(np.stack([ladder.omega for ladder in ladders]))
    return [ladders[place] for place in np.sort(costs.argsort(kind="stable")[:_SCALINGS_KEPT])]
