"""What lies between two tensors whose pairs do not keep their lengths."""

import itertools

import torch

from rope_bench._stages.explanation import Explanation
from rope_bench._stages.rotation.probes.spans import Span
from rope_reference._pairs import pair_channels

_MOST_HEADS = 256
_CLOSE = 0.04  # of a squared length: a few roundings to bfloat16


def no_rotation(before: torch.Tensor, after: torch.Tensor, stated: Span | None) -> Explanation | None:
    """For float64 [batch, seq, heads, head_dim]."""
    x, y = before.flatten(0, 1), after.flatten(0, 1)
    if not y.isfinite().all():
        return None
    if side := _side_of_norm(x, y, stated):
        advice = "dump the first tensor after the norm" if side == "before" else "dump the second before it"
        sentence = f"a norm lies between the two tensors, {side} the rotation; {advice}"
        return Explanation("norm", f"norm-{side}", sentence)
    given, got = (each.norm(dim=-1).flatten() for each in (x, y))
    is_moved = not torch.allclose(given, got, rtol=0.02)
    if is_moved and torch.allclose(given.sort().values, got.sort().values, rtol=0.006):
        sentence = "its heads come out in other places: the two tensors' axes are in different orders"
        return Explanation("layout", "other-rows", sentence)
    return None


def _side_of_norm(x: torch.Tensor, y: torch.Tensor, stated: Span | None) -> str:
    """With a norm, a pair's squared length is a weighted sum of the squares on the norm's other side."""
    width = x.shape[-1]
    spans = [stated] if stated else []
    spans += [Span(0, width // 2 * 2, "adjacent", "adjacent")]
    spans += [Span(0, width // parts // 2 * 2, "half", "half") for parts in (1, 2, 4) if width >= 2 * parts]
    for span, over, centred in itertools.product(spans, ((2,), (1, 2)), (False, True)):
        moved = x - x.mean(over, keepdim=True) if centred else x
        normed = (moved / moved.square().mean(over, keepdim=True).sqrt()).nan_to_num(0)
        # The heads share their weights, unless the norm is over the whole token.
        heads = slice(None) if over == (2,) else slice(1)
        given, plain, got = (
            _pairs(each[:, heads].flatten(0, 1)[:_MOST_HEADS], span, pairing)
            for each, pairing in ((normed, span.pairing), (x, span.pairing), (y, span.output_pairing))
        )
        # A mere gain for each pair is a wrong magnitude.
        if _left(given, got, centred) < min(_CLOSE, _left(plain.norm(dim=-1, keepdim=True), got) / 3):
            return "before"
        if _left(got, given, centred) < min(_CLOSE, _left(got.norm(dim=-1, keepdim=True), plain) / 3):
            return "after"
    return ""


def _pairs(heads: torch.Tensor, span: Span, pairing: str) -> torch.Tensor:
    """[pairs, heads, 2]"""
    channels = pair_channels(pairing, span.rotary_start, span.rotary_dim // 2)
    return torch.stack([heads[:, each].T for each in channels], dim=-1)


def _left(weighted: torch.Tensor, other: torch.Tensor, has_bias: bool = False) -> float:
    """The share of the other pairs' squared lengths that the best weights leave unexplained."""
    terms = [weighted.square(), *([weighted, torch.ones_like(weighted[..., :1])] if has_bias else [])]
    given, wanted = torch.cat(terms, dim=-1), other.square().sum(-1, keepdim=True)
    if given.shape[1] < 2 * given.shape[2]:
        return 1.0
    left = wanted - given @ (torch.linalg.pinv(given) @ wanted)
    return float((left.norm(dim=1) / wanted.norm(dim=1)).nanmedian())
