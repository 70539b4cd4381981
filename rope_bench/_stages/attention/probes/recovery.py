"""Works out which rotated q would give an attention kernel's output, as the kernel never shows it.

In a history of "pairs", each channel of the output depends mostly on the same channel of q, and grows about
exponentially with it. Inverting that gives a first guess, and Newton's method finishes the job.
"""

from typing import NamedTuple

import torch

from rope_bench._stages.attention.oracle import by_key_head, by_token
from rope_bench._stages.attention.probes.guesses import WrongRow
from rope_bench._stages.attention.spec import showing_length
from rope_bench._stages.stage import Bounded, rounded_once
from rope_reference._attention import softmax

_GUESSING_STEPS, _MOST_NEWTON_STEPS = 24, 12
_MOST_PRODUCTS = 2**31  # in one step
_LEAST_OUTPUT = 1e-3  # its logarithm is taken; an element's usual size is 1
_BOUND_FLOOR = 0.1  # the bound is nearly a share of each element plus this, which the new tokens set
_CLOSE_ENOUGH = 1 / 16  # of a bound
_USUAL_SHARE = 1 / 3  # of a bound: what rounding errors come to, as they do not all go one way


class Recovered(NamedTuple):
    """Both are [tokens, heads, channels]."""

    q: torch.Tensor
    noise: torch.Tensor  # how far off each channel may be, as the output was rounded


def recovered_q(row: WrongRow) -> Recovered | None:
    """None if the history does not show q, the work is too much, or no q gives that output."""
    case = row.case
    if case.history != "pairs" or case.v_dim or row.start < showing_length(case.head_dim):
        return None
    if row.right.q.numel() * case.head_dim * (len(row.places) + case.head_dim) > _MOST_PRODUCTS:
        return None
    equation = _Equation(row)
    return equation.solved(equation.first_guess())


class _Equation:
    """softmax(q @ keys.T) @ values = got. Each tensor is [key heads, queries or places, channels]."""

    def __init__(self, row: WrongRow) -> None:
        right, key_heads = row.right, row.case.k_heads
        self._tokens, heads = row.output.shape[:2]
        compared = rounded_once(Bounded(*row.stage.attended(right, row.seen.contract)), row.output)
        self._right_q = by_key_head(right.q, key_heads)
        self._got = by_key_head(compared.got, key_heads)
        self._expected = by_key_head(compared.expected, key_heads)
        self._allowed = by_key_head(compared.allowed, key_heads)
        self._keys = right.keys.transpose(0, 1) * right.scale
        self._values = right.values.transpose(0, 1)
        self._mask = right.seen.repeat_interleave(heads // key_heads, 0)
        self._in_history = row.places < row.stage.append.lengths[row.index]

    def _weights(self, q: torch.Tensor) -> torch.Tensor:
        weights: torch.Tensor = softmax(torch, q @ self._keys.mT, self._mask)
        return weights

    def first_guess(self) -> torch.Tensor:
        """Each channel is moved alone, until the history gives its part of the output."""
        old_values = self._values * self._in_history[:, None]
        new_values = self._values - old_values
        exponent = (self._keys * old_values).sum(1, keepdim=True) / old_values.sum(1, keepdim=True)
        q = self._right_q
        for _ in range(_GUESSING_STEPS):
            weights = self._weights(q)
            wanted = (self._got - weights @ new_values).clamp(min=_LEAST_OUTPUT)
            q = q + (wanted / (weights @ old_values)).log() / exponent
        return q

    def solved(self, q: torch.Tensor) -> Recovered | None:
        for _ in range(_MOST_NEWTON_STEPS):
            weights = self._weights(q)
            output = weights @ self._values
            centred = self._values[:, None] - output[:, :, None]
            jacobian = (weights[..., None] * centred).mT @ self._keys[:, None]
            inverse, singular = torch.linalg.inv_ex(jacobian)
            if singular.any():
                return None
            miss, allowed = self._got - output, self._allowed_at(output)
            if (miss.abs() <= _CLOSE_ENOUGH * allowed).all():
                noise = _USUAL_SHARE * _times(inverse.square(), allowed.square()).sqrt()
                return Recovered(by_token(q, self._tokens), by_token(noise, self._tokens))
            q = q + _times(inverse, miss).clamp(-1, 1)
        return None

    def _allowed_at(self, output: torch.Tensor) -> torch.Tensor:
        """The bound was worked out for the right output, so it is scaled to this one."""
        return self._allowed * ((output.abs() + _BOUND_FLOOR) / (self._expected.abs() + _BOUND_FLOOR))


def _times(matrices: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    return (matrices @ vectors[..., None])[..., 0]
