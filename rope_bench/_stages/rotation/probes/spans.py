"""Which channels rotate, and with which partners. A pair keeps its length, whatever its frequency."""

import itertools
from typing import NamedTuple

import torch

from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.rotation.probes.formula import pairing_words
from rope_bench._stages.rotation.probes.pairs import Pairs
from rope_reference._bound import FORMATS
from rope_reference._pairs import Pairing, pair_channels

_PAIRINGS: tuple[Pairing, ...] = ("half", "adjacent")
_HEADS_TO_RANK_BY = 64


class Span(NamedTuple):
    rotary_start: int
    rotary_dim: int
    pairing: Pairing
    output_pairing: Pairing

    def lengths(self, x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Of each pair, before and after."""
        before, after = (
            torch.hypot(*(values[..., c] for c in pair_channels(p, self.rotary_start, self.rotary_dim // 2)))
            for values, p in ((x, self.pairing), (y, self.output_pairing))
        )
        return before, after

    def gain(self, x: torch.Tensor, y: torch.Tensor) -> float:
        before, after = self.lengths(x, y)
        return float((after / before).nanmedian())

    def misses(self, x: torch.Tensor, y: torch.Tensor, dtype: str) -> torch.Tensor:
        """How much each pair's length changes, one gain aside, in units of what rounding can do."""
        (before, after), form = self.lengths(x, y), FORMATS[dtype]
        room = max(4 * form.roundoff, 2.0**-18) * (after + before) + 16 * form.underflow
        return (after - self.gain(x, y) * before).abs() / room

    def holds(self, x: torch.Tensor, y: torch.Tensor, dtype: str) -> bool:
        return bool((self.misses(x, y, dtype) <= 1).all())


def changed_channels(x: torch.Tensor, y: torch.Tensor, dtype: str) -> list[int]:
    slack = 2 * FORMATS[dtype].roundoff * x.abs() + FORMATS[dtype].underflow
    return ((y - x).abs() > slack).flatten(0, -2).any(0).nonzero()[:, 0].tolist()


def spans_of(x: torch.Tensor, y: torch.Tensor, dtype: str) -> list[Span]:
    """Those that explain the lengths. Slow adjacent pairs may stand still, so several widths can."""
    x, y, head_dim = x.flatten(0, -2), y.flatten(0, -2), x.shape[-1]
    if not (changed := changed_channels(x, y, dtype)):
        return []
    spans = [
        Span(start, width, *pairings)
        for start in dict.fromkeys((changed[0], changed[0] // 2 * 2, changed[0] // 8 * 8, 0))
        for width in range(changed[-1] // 2 * 2 + 2 - start // 2 * 2, head_dim - start + 1, 2)
        for pairings in itertools.product(_PAIRINGS, repeat=2)
    ]
    change = ((y - x).abs() / (y.abs() + x.abs())).nansum(1)
    few = change.argsort(descending=True)[:_HEADS_TO_RANK_BY]
    some_x, some_y = x[few], y[few]
    costs = {span: float(span.misses(some_x, some_y, dtype).square().sum()) for span in spans}
    costs = {span: cost for span, cost in costs.items() if cost <= len(few) * span.rotary_dim}
    if not costs:
        return []
    best = min(costs, key=costs.__getitem__)
    if not (best.holds(x, y, dtype) and 2.0**-20 < best.gain(x, y) < 2.0**20):
        return []
    return [span for span, cost in costs.items() if cost <= 1.05 * costs[best] and span[2:] == best[2:]]


@probe
def other_span(seen: Pairs) -> Explanation | None:
    """Unlike `other_formula`, this needs no frequency to be right."""
    case, dtype = seen.case, seen.case.dtype
    if not seen.is_linear or case.backward:
        return None
    due = Span(case.rotary_start, case.rotary_dim, case.pairing, case.output_pairing)
    if due.holds(seen.x, seen.got, dtype) and not seen.wrong[..., ~seen.in_span].any():
        return None
    if not (spans := spans_of(seen.x, seen.got, dtype)) or due in spans:
        return None
    # Slow pairs leave the width open, and then the right one is the likeliest.
    used = max(reversed(spans), key=lambda span: (span[:2] == due[:2], span.rotary_dim == due.rotary_dim))
    paired = f"it {pairing_words(*used[2:])}, where the right RoPE {pairing_words(*due[2:])}"
    if used[:2] == due[:2]:
        return Explanation("pairing", "-to-".join(used[2:]), paired)
    sentence = f"it rotates {_channels(used)}, not {_channels(due)}"
    return Explanation("span", "other-span", sentence if used[2:] == due[2:] else f"{sentence}; and {paired}")


def _channels(span: Span) -> str:
    return f"channels {span.rotary_start} to {span.rotary_start + span.rotary_dim - 1}"
