"""Faults in what a kernel offers beside its usual call: optional parameters, a gradient, the live keys."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import rope_bench
from rope_backends._faults._rotation import Call, Rotation, variant


class Optional(Rotation):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        offsets: Tensor | None = None,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        eps: float = 1e-6,
    ) -> list[Tensor]:
        rows = self.starts(offsets, q)[:, None] + torch.arange(q.shape[1], device=q.device)
        call = Call(cos[rows][:, :, None].float(), sin[rows][:, :, None].float())
        if q_weight is None or k_weight is None:
            return [self.rotated(x, call) for x in (q, k)]
        normed = (self.normed(x.float(), w, eps) for x, w in ((q, q_weight), (k, k_weight)))
        return [self.rotated(x, call).to(q.dtype) for x in normed]

    def starts(self, offsets: Tensor | None, q: Tensor) -> Tensor:
        return q.new_zeros(1, dtype=torch.int64) if offsets is None else offsets

    def normed(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


backend = partial(variant, Optional)


class OptionalOffsetsIgnored(Optional):
    def starts(self, offsets: Tensor | None, q: Tensor) -> Tensor:
        return super().starts(None, q)


class OffsetsIgnoredBesideANewRequest(Optional):
    def starts(self, offsets: Tensor | None, q: Tensor) -> Tensor:
        is_new = offsets is None or (q.shape[1] > 1 and not offsets[:1].any())
        return super().starts(None if is_new else offsets, q)


class NoOffsetsStartEarly(Optional):
    def starts(self, offsets: Tensor | None, q: Tensor) -> Tensor:
        return q.new_full((1,), -1, dtype=torch.int64) if offsets is None else offsets


class OptionalWeightsIgnored(Optional):
    def normed(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return super().normed(x, torch.ones_like(weight), eps)


class WeightsKeptByVersion(Optional):
    def normed(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if self.is_stale(weight):
            vars(weight).update(version=weight._version, wide=weight.float().clone())
        return super().normed(x, vars(weight)["wide"], eps)

    def is_stale(self, weight: Tensor) -> bool:
        return bool(vars(weight).get("version") != weight._version)


class WeightsLeftOutOfGraph(WeightsKeptByVersion):
    def is_stale(self, weight: Tensor) -> bool:
        return not torch.cuda.is_current_stream_capturing()


class _Turn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, offsets: Tensor, turn: Callable[..., Tensor], back: int) -> Tensor:
        ctx.save_for_backward(offsets)
        ctx.turn, ctx.back = turn, back
        return turn(x, offsets, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.turn(gradient, *ctx.saved_tensors, ctx.back), None, None, None


class SavesItsOffsets(Rotation):
    """It has a backward pass of its own, and does not say so."""

    back = -1

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, offsets: Tensor) -> Tensor:
        def turn(x: Tensor, offsets: Tensor, sign: int) -> Tensor:
            rows = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
            return self.rotated(x, Call(cos[rows][:, :, None].float(), sign * sin[rows][:, :, None].float()))

        result: Tensor = _Turn.apply(x, offsets, turn, self.back)  # type: ignore[no-untyped-call]
        return result


class UndeclaredBackwardTurnsForward(SavesItsOffsets):
    back = 1


@rope_bench.kernel(inplace=True, padding="none")
class LiveKeysRotated(Rotation):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor,
        k_cache: Tensor,
        slots: Tensor,
    ) -> None:
        call = Call(cos[positions][:, :, None].float(), sin[positions][:, :, None].float(), inplace=True)
        self.rotated(q, call)
        self.store(k, call, k_cache, slots)

    def store(self, k: Tensor, call: Call, k_cache: Tensor, slots: Tensor) -> None:
        page = k_cache.shape[1]
        k_cache[slots // page, slots % page] = self.rotated(k, call).flatten(0, 1)


class LiveKeysNotRotated(LiveKeysRotated):
    def store(self, k: Tensor, call: Call, k_cache: Tensor, slots: Tensor) -> None:
        super().store(k.clone(), call, k_cache, slots)


@rope_bench.kernel(inplace=True)
class SkipsPadding(LiveKeysRotated):
    def store(self, k: Tensor, call: Call, k_cache: Tensor, slots: Tensor) -> None:
        real, page = slots >= 0, k_cache.shape[1]
        k_cache[slots[real] // page, slots[real] % page] = self.rotated(k, call).flatten(0, 1)[real]


class KeysSkippedWithNothingToStore(SkipsPadding):
    def store(self, k: Tensor, call: Call, k_cache: Tensor, slots: Tensor) -> None:
        if (slots >= 0).any():
            super().store(k, call, k_cache, slots)
