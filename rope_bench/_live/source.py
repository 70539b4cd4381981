"""Finds the vectors that a layer rotates, among the tensors that its attention module made."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rope_bench._live.recording import Operand
from rope_bench._live.tap import TRACED_TOKENS, Received, is_fixed
from rope_reference._layer import Layer
from rope_reference._pairs import Pairing, pair_channels

# From the words in the names of the other one's modules.
_OWN_WORDS = {"q": {"k": "q", "wk": "wq", "key": "query"}, "k": {"q": "k", "wq": "wk", "query": "key"}}


@dataclass(frozen=True)
class Source:
    """What every token's q or k is before the rotation."""

    heads: Tensor  # float64 [heads, head_dim]
    is_exact: bool
    was_seen: bool  # if not, it was worked back from position 0, where only the magnitude is applied
    is_reordered: bool = False  # at position 0, attention gets its channels in another order than is stated
    is_exchanged: bool = False  # q is made from k's vectors, or k from q's


class _Match(NamedTuple):
    span: Tensor  # [heads, rotary_dim]
    gain: float  # from it to what attention received


def find_source(received: Received, operand: Operand, layer: Layer | None) -> Source:
    """From a traced run, whose first token is at position 0."""
    source = _before_the_rotation(received, operand, layer)
    return replace(source, is_exchanged=_is_the_other_operand(received, operand, source))


def _before_the_rotation(received: Received, operand: Operand, layer: Layer | None) -> Source:
    tokens = getattr(received, operand)
    first = tokens[0, 0].to("cpu", torch.float64, copy=True)
    if (lost := _lost(tokens)).any():
        # Any ordinary value in their place makes the recording fail there.
        return Source(first.masked_fill(lost, 1.0), is_exact=True, was_seen=True)
    if layer is None:
        return Source(first, is_fixed(first), was_seen=False)
    span, tolerance = rotated_span(layer), _tolerance(tokens.dtype)
    magnitude = layer.frequencies(TRACED_TOKENS)[1]
    as_stated = _reordered(first[:, span], layer.output_pairing, layer.pairing)
    at_zero, is_reordered = _undisturbed(received, operand, layer, as_stated)

    def source(rotated: Tensor, was_seen: bool) -> Source:
        first[:, span] = rotated
        heads = _in_their_first_order(received, layer, first)
        return Source(heads, is_fixed(heads), was_seen, is_reordered or not torch.equal(heads, first))

    def spans(varying: bool) -> list[Tensor]:
        return [_repeated(each, len(first)) for each in _spans(received, layer, len(first), varying)]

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
            return source(best.span, was_seen=True)
    # A model that rotates too few channels leaves the others without the magnitude.
    for each in spans(varying=False):
        misses = torch.minimum((each - at_zero).abs(), (magnitude * each - at_zero).abs())
        if not found and misses.max() <= tolerance * at_zero.abs().max():
            return source(each, was_seen=True)
    return source(at_zero / magnitude, was_seen=False)


def _lost(tokens: Tensor) -> Tensor:
    """[heads, head_dim]: what no rotation makes of the fixed vectors, which are finite and have no zero."""
    traced = tokens[0, :TRACED_TOKENS].cpu()
    is_blank = (traced == 0).all(dim=(0, 1))
    # One channel may cancel by chance, and if all are blank, nothing was there to rotate.
    has_blanks = 1 < is_blank.sum() < len(is_blank)
    return ~traced.isfinite().all(0) | (is_blank & has_blanks)


def _undisturbed(received: Received, operand: Operand, layer: Layer, at_zero: Tensor) -> tuple[Tensor, bool]:
    """`at_zero` with the heads and the order of the earliest tensor that shares a head with it.

    What the rotation does to every token alike would otherwise pass for the vectors that it was given. The
    second value says whether the order was another.
    """
    tolerance = _tolerance(getattr(received, operand).dtype)
    k_heads = 1 if layer.rotary_start else layer.k_heads  # latent attention rotates one key for all heads
    counts = (layer.heads if operand == "q" else k_heads, len(at_zero.unique(dim=0)))
    orders = (at_zero, _reordered(at_zero, "half", "adjacent"), _reordered(at_zero, "adjacent", "half"))
    for heads, ordered in itertools.product(_spans(received, layer, len(at_zero), varying=False), orders):
        if len(heads) in counts and (alike := _alike(heads, ordered, tolerance)).any():
            has_all_heads = alike.any(0).all() and alike.any(1).all()
            return ordered if has_all_heads else _repeated(heads, len(at_zero)), ordered is not at_zero
    return at_zero, False


def _in_their_first_order(received: Received, layer: Layer, heads: Tensor) -> Tensor:
    """Each head's channels as in the earliest tensor that has exactly the same values."""
    heads = heads.clone()
    for part in (slice(0, layer.head_dim), rotated_span(layer)):
        width, values = part.stop - part.start, heads[:, part].sort().values
        for earlier in _as_heads(received, [width], len(heads), varying=False):
            if torch.equal((earlier := _repeated(earlier, len(heads))).sort().values, values):
                heads[:, part] = earlier
                return heads
    return heads


def _is_the_other_operand(received: Received, operand: Operand, source: Source) -> bool:
    """Whether it has a head of the other one's projection or norm, where it has such a module of its own."""
    head, tolerance = source.heads[:1], _tolerance(received.q.dtype)
    for name, vector in received.vectors.items():
        own_name = "_".join(_OWN_WORDS[operand].get(word, word) for word in name.split("_"))
        is_the_others = own_name != name and own_name in received.vectors
        if is_the_others and len(vector) % head.numel() == 0:
            heads = vector.double().view(-1, head.numel())
            if _alike(heads, head, tolerance).any():
                return True
    return False


def keeps_pairs(tokens: Tensor, layer: Layer, pairing: Pairing) -> bool:
    """Whether each pair has one length in all tokens, as it has if they differ only by a rotation."""
    lengths = _lengths(tokens[0, :TRACED_TOKENS, :, rotated_span(layer)].cpu().double(), pairing)
    return bool((lengths - lengths[0]).abs().max() <= _tolerance(tokens.dtype) * lengths.max())


def rotated_span(layer: Layer) -> slice:
    return slice(layer.rotary_start, layer.rotary_start + layer.rotary_dim)


def _tolerance(dtype: torch.dtype) -> float:
    return max(2 * torch.finfo(dtype).eps, 1e-5)


def _as_heads(received: Received, widths: Iterable[int], count: int, varying: bool) -> Iterator[Tensor]:
    """Each traced tensor in turn, cut into heads of such a width, if those can be repeated to `count`."""
    for traced, width in itertools.product(received.trace, widths):
        heads, rest = divmod(traced.first_token.numel(), width)
        if traced.varies == varying and not rest and count % heads == 0:
            yield traced.first_token.view(heads, width)


def _spans(received: Received, layer: Layer, count: int, varying: bool) -> Iterator[Tensor]:
    """The rotated channels, of whole heads or alone."""
    for heads in _as_heads(received, dict.fromkeys((layer.head_dim, layer.rotary_dim)), count, varying):
        yield heads if heads.shape[1] == layer.rotary_dim else heads[:, rotated_span(layer)]


def _repeated(heads: Tensor, count: int) -> Tensor:
    """Attention may get a head several times."""
    return heads.repeat_interleave(count // len(heads), 0)


def _alike(some: Tensor, others: Tensor, tolerance: float) -> Tensor:
    """[some, others]: whether one head is a positive multiple of the other. A head of zeros is like none."""
    units = (heads / heads.norm(dim=1, keepdim=True) for heads in (some, others))
    return torch.cdist(*units) <= tolerance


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
