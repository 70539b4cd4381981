"""Finds the vectors that a layer rotates, among the tensors that its attention module made."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rope_bench._live.recording import Operand
from rope_bench._live.tap import TRACED_TOKENS, Received, Traced, is_fixed
from rope_reference._layer import Layer
from rope_reference._pairs import Pairing, pair_channels


@dataclass(frozen=True)
class Source:
    """What every token's q or k is before the rotation."""

    heads: Tensor  # float64 [heads, head_dim]
    is_exact: bool
    was_seen: (
        bool  # if not, it was worked back from position 0, where the rotation only applies the magnitude
    )


class _Match(NamedTuple):
    span: Tensor  # [heads, rotary_dim]
    gain: float  # from it to what attention received


def find_source(received: Received, operand: Operand, layer: Layer | None) -> Source:
    """From a traced run, whose first token is at position 0."""
    tokens = getattr(received, operand)
    first = tokens[0, 0].to("cpu", torch.float64, copy=True)
    if layer is None:
        return Source(first, is_fixed(first), was_seen=False)
    span, tolerance = rotated_span(layer), _tolerance(tokens.dtype)
    magnitude = layer.frequencies(TRACED_TOKENS)[1]
    at_zero = _reordered(first[:, span], layer.output_pairing, layer.pairing)

    def spans(varying: bool) -> list[Tensor]:
        chosen = (traced for traced in received.trace if traced.varies == varying)
        return [each for traced in chosen for each in _spans(traced, first, layer)]

    def matches(
        target: Tensor, varying: bool, view: Callable[[Tensor], Tensor] = torch.clone
    ) -> list[_Match]:
        gains = ((each, _gain(view(each), view(target), tolerance)) for each in spans(varying))
        return [_Match(each, gain) for each, gain in gains if gain]

    # A wrong model may write its pairs in another order, or turn them even at position 0.
    found = (
        matches(at_zero, varying=False)
        or matches(first[:, span], varying=False)
        or matches(at_zero, varying=False, view=lambda each: _lengths(each, layer.pairing))[:1]
    )
    if found:
        best = min(found, key=lambda match: abs(math.log(match.gain / magnitude)))
        # A later scale of q is the softmax's. So is one of k, if attention applies none or k is normed.
        is_normed = math.isclose(first.square().mean(), 1, rel_tol=max(tolerance, 1e-3))
        may_be_scaled = operand == "q" or received.softmax_scale == 1 or is_normed
        is_scaled_later = (
            may_be_scaled
            and not math.isclose(best.gain, magnitude, rel_tol=tolerance)
            and any(
                math.isclose(best.gain / rotated.gain, magnitude, rel_tol=tolerance)
                for rotated in matches(first[:, span], varying=True)
            )
        )
        if not is_scaled_later:
            first[:, span] = best.span
            return Source(first, is_fixed(first), was_seen=True)
    # A model that rotates too few channels leaves the others without the magnitude.
    for each in spans(varying=False):
        misses = torch.minimum((each - at_zero).abs(), (magnitude * each - at_zero).abs())
        if not found and misses.max() <= tolerance * at_zero.abs().max():
            first[:, span] = each
            return Source(first, is_fixed(first), was_seen=True)
    first[:, span] = at_zero / magnitude
    return Source(first, is_fixed(first), was_seen=False)


def keeps_pairs(tokens: Tensor, layer: Layer, pairing: Pairing) -> bool:
    """Whether each pair has one length in all tokens, as it has if they differ only by a rotation."""
    lengths = _lengths(tokens[0, :TRACED_TOKENS, :, rotated_span(layer)].cpu().double(), pairing)
    return bool((lengths - lengths[0]).abs().max() <= _tolerance(tokens.dtype) * lengths.max())


def rotated_span(layer: Layer) -> slice:
    return slice(layer.rotary_start, layer.rotary_start + layer.rotary_dim)


def _tolerance(dtype: torch.dtype) -> float:
    return max(2 * torch.finfo(dtype).eps, 1e-5)


def _spans(traced: Traced, first: Tensor, layer: Layer) -> Iterator[Tensor]:
    """The tensor as whole heads or as their rotated channels. Attention may get a head several times."""
    for width, span in {layer.head_dim: rotated_span(layer), layer.rotary_dim: slice(None)}.items():
        heads, rest = divmod(traced.first_token.numel(), width)
        if not rest and len(first) % heads == 0:
            yield traced.first_token.view(heads, width)[:, span].repeat_interleave(len(first) // heads, 0)


def _gain(source: Tensor, target: Tensor, tolerance: float) -> float | None:
    """The positive number that takes one to the other, if there is one."""
    gain = float((source * target).sum() / source.square().sum())
    return (
        gain if gain > 0 and (gain * source - target).abs().max() <= tolerance * target.abs().max() else None
    )


def _lengths(span: Tensor, pairing: Pairing) -> Tensor:
    u, v = pair_channels(pairing, 0, span.shape[-1] // 2)
    return torch.hypot(span[..., u], span[..., v])


def _reordered(span: Tensor, pairing: Pairing, wanted: Pairing) -> Tensor:
    result, pairs = torch.empty_like(span), span.shape[-1] // 2
    for old, new in zip(pair_channels(pairing, 0, pairs), pair_channels(wanted, 0, pairs), strict=True):
        result[..., new] = span[..., old]
    return result
