"""Faults in a kernel that looks its factors up by position."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rope_backends._faults._rotation import Call, Rotation, as_contiguous, variant

_LARGE_BATCH = 10_240


class ByTable(Rotation):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor,
        interleaved: bool,
        conjugate: bool,
        rotary_start: int,
        inplace: bool,
    ) -> tuple[Tensor, Tensor]:
        cos, sin = (self.rows(t, positions)[:, :, None].float() for t in (cos, self.signed(sin, conjugate)))
        return self.both(q, k, Call(cos, sin, interleaved, rotary_start, inplace))

    def signed(self, sin: Tensor, conjugate: bool) -> Tensor:
        return -sin if conjugate else sin

    def rows(self, table: Tensor, positions: Tensor) -> Tensor:
        return table[positions]

    def both(self, q: Tensor, k: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return self.rotated(q, call), self.rotated(k, call)


backend = partial(variant, ByTable)


class PairingIgnored(ByTable):
    def channels(self, x: Tensor, call: Call) -> tuple[slice, slice]:
        return super().channels(x, replace(call, interleaved=False))


class KeysPairedByHalves(ByTable):
    def both(self, q: Tensor, k: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return self.rotated(q, call), self.rotated(k, replace(call, interleaved=False))


class SineFlipped(ByTable):
    def signed(self, sin: Tensor, conjugate: bool) -> Tensor:
        return sin if conjugate else -sin


class ConjugateIgnored(ByTable):
    def signed(self, sin: Tensor, conjugate: bool) -> Tensor:
        return sin


class SineNegatedInPlace(ByTable):
    def signed(self, sin: Tensor, conjugate: bool) -> Tensor:
        return sin.neg_() if conjugate else sin


class FirstRowPositions(ByTable):
    def rows(self, table: Tensor, positions: Tensor) -> Tensor:
        return table[positions[:1]]


class DecodeOffsetDropped(ByTable):
    def rows(self, table: Tensor, positions: Tensor) -> Tensor:
        return table[positions * (positions.shape[1] > 1)]


class PositionsClamped(ByTable):
    def rows(self, table: Tensor, positions: Tensor) -> Tensor:
        return table[positions.clamp(max=2047)]


class RowPastTable(ByTable):
    def rows(self, table: Tensor, positions: Tensor) -> Tensor:
        # It fetches the next row ahead of its use, with no check that there is one.
        ahead = table.as_strided((len(table), 2, table.shape[1]), (table.shape[1], table.shape[1], 1))
        return (ahead[:, 0] + 0 * ahead[:, 1])[positions]


class StartIgnored(ByTable):
    def channels(self, x: Tensor, call: Call) -> tuple[slice, slice]:
        return super().channels(x, replace(call, start=0))


class LargeBatchSpan(ByTable):
    def channels(self, x: Tensor, call: Call) -> tuple[slice, slice]:
        if x.shape[:3].numel() >= _LARGE_BATCH:
            call = replace(call, start=x.shape[-1] - 2 * call.cos.shape[-1])
        return super().channels(x, call)


class PairsPastTile(ByTable):
    def turn(self, u: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        first, second = super().turn(u, v, call)
        first[..., 64:], second[..., 64:] = u[..., 64:], v[..., 64:]
        return first, second


class NoKeyHeads(ByTable):
    def both(self, q: Tensor, k: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return super().both(q, k, call) if k.shape[2] else (self.destination(q, call), k)


class GroupedKeysSkipped(ByTable):
    def both(self, q: Tensor, k: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        grouped = k.shape[2] < q.shape[2]
        return self.rotated(q, call), self.destination(k, call) if grouped else self.rotated(k, call)


class PassThroughUnwritten(ByTable):
    def destination(self, x: Tensor, call: Call) -> Tensor:
        return x if call.inplace else torch.empty_like(x)


class AlwaysInPlace(ByTable):
    def destination(self, x: Tensor, call: Call) -> Tensor:
        return x


class InPlaceOnCopy(ByTable):
    def destination(self, x: Tensor, call: Call) -> Tensor:
        return x.contiguous() if call.inplace else x.clone()


class StridesIgnored(ByTable):
    def load(self, x: Tensor) -> Tensor:
        return as_contiguous(x)


class PartnerOverwritten(ByTable):
    def turn(self, u: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        first, second = super().turn(u, v, call)
        return first, super().turn(first, v, call)[1] if call.inplace else second


class FactorsInHalf(ByTable):
    def turn(self, u: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return super().turn(u, v, replace(call, cos=call.cos.half().float(), sin=call.sin.half().float()))


class StoreTruncated(ByTable):
    def rounded(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype == torch.bfloat16:
            y = (y.view(torch.int32) & -(2**16)).view(torch.float32)
        return y.to(dtype)


class StoreSaturated(ByTable):
    def rounded(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        return y.clamp(-65504, 65504).to(dtype)


class PrefillSkipsAKeyHead(ByTable):
    def both(self, q: Tensor, k: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        last = k[:, :, -1:].clone()
        q, k = super().both(q, k, call)
        if q.shape[1] >= 1024 and q.shape[2:] == (32, 128):
            k[:, :, -1:] = last
        return q, k


class KeysTakeQueryStrides(ByTable):
    def both(self, q: Tensor, k: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return super().both(q, as_contiguous(k) if q.is_contiguous() and q.shape[1] > 1 else k, call)


class DraftsTakenForASequence(ByTable):
    def rows(self, table: Tensor, positions: Tensor) -> Tensor:
        # Where no position is more than one past all those before it, it counts on from the first.
        steps = positions[:, 1:] - positions.cummax(1).values[:, :-1]
        counts_on = (steps <= 1).all(1, True) & (positions[:, 1:] > positions[:, :1]).all(1, True)
        counted = positions[:, :1] + torch.arange(positions.shape[1], device=positions.device)
        return table[torch.where(counts_on, counted.clamp(max=len(table) - 1), positions)]


class ContextPastScratch(ByTable):
    def rows(self, table: Tensor, positions: Tensor) -> Tensor:
        return table[positions % max(1, 2**22 // table.shape[1])]
