"""Faults in a kernel that norms and rotates q and k, and stores k and v in a paged fp8 cache."""

from functools import partial

import torch
from torch import Tensor

import rope_bench
from rope_backends._faults._rotation import Call, Rotation, as_contiguous, looked_up, variant


@rope_bench.kernel(table_dtype="float32")
class Fused(Rotation):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos_sin_cache: Tensor,
        positions: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        eps: float,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        k_scale: Tensor,
        v_scale: Tensor,
    ) -> Tensor:
        self.call, self.dtype = looked_up(cos_sin_cache, positions), q.dtype
        q_weight, k_weight = (weight.float() for weight in self.weights(q_weight, k_weight))
        keys, values = self.stored(self.normed(k.float(), k_weight, eps), v.float())
        for cache, x, scale in zip(
            (k_cache, v_cache), (keys, values), self.scales(k_scale, v_scale), strict=True
        ):
            self.write(
                cache.view(torch.uint8),
                self.cast(self.scaled(x, scale)).view(torch.uint8).flatten(0, 1),
                slots,
            )
        return self.rotated(self.normed(q.float(), q_weight, eps), self.call).to(q.dtype)

    def weights(self, of_q: Tensor, of_k: Tensor) -> tuple[Tensor, Tensor]:
        return of_q, of_k

    def mean_square(self, x: Tensor) -> Tensor:
        return x.square().mean(-1, keepdim=True)

    def normed(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(self.mean_square(x) + eps) * weight

    def stored(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.rotated(k, self.call), v

    def scales(self, of_k: Tensor, of_v: Tensor) -> tuple[Tensor, Tensor]:
        return of_k, of_v

    def scaled(self, x: Tensor, scale: Tensor) -> Tensor:
        return x / scale

    def cast(self, x: Tensor) -> Tensor:
        return x.clamp(-448, 448).to(torch.float8_e4m3fn)

    def write(self, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
        real = slots >= 0
        cache[slots[real] // cache.shape[1], slots[real] % cache.shape[1]] = rows[real]


backend = partial(variant, Fused)


def _kept(tensor: Tensor) -> Tensor:
    """A float32 copy, made once and left on the tensor."""
    kept: Tensor = vars(tensor).setdefault("kept", tensor.float().clone())
    return kept


class WeightsKept(Fused):
    def weights(self, of_q: Tensor, of_k: Tensor) -> tuple[Tensor, Tensor]:
        return _kept(of_q), _kept(of_k)


class ScalesKept(Fused):
    def scales(self, of_k: Tensor, of_v: Tensor) -> tuple[Tensor, Tensor]:
        return _kept(of_k), _kept(of_v)


class EpsOutsideTheRoot(Fused):
    def normed(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x / (self.mean_square(x).sqrt() + eps) * weight


class EpsHardCoded(Fused):
    def normed(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return super().normed(x, weight, 1e-6)


class EpsOnTheSum(Fused):
    def normed(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return super().normed(x, weight, eps / x.shape[-1])


class KeysTakeQueryWeight(Fused):
    def weights(self, of_q: Tensor, of_k: Tensor) -> tuple[Tensor, Tensor]:
        return of_q, of_q


class WeightPlusOne(Fused):
    def weights(self, of_q: Tensor, of_k: Tensor) -> tuple[Tensor, Tensor]:
        return of_q + 1, of_k + 1


class MeanOverTheSpan(Fused):
    def mean_square(self, x: Tensor) -> Tensor:
        return super().mean_square(x[..., : 2 * self.call.cos.shape[-1]])


class MeanOverPaddedWidth(Fused):
    def mean_square(self, x: Tensor) -> Tensor:
        return x.square().sum(-1, keepdim=True) / (1 << (x.shape[-1] - 1).bit_length())


class SquaresInHalf(Fused):
    def mean_square(self, x: Tensor) -> Tensor:
        return (x.half().square().float() if self.dtype == torch.float16 else x.square()).mean(
            -1, keepdim=True
        )


class NormRoundsEarly(Fused):
    def normed(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return super().normed(x, weight, eps).to(self.dtype).float()


class ValuesTakeKeyScale(Fused):
    def scales(self, of_k: Tensor, of_v: Tensor) -> tuple[Tensor, Tensor]:
        return of_k, of_k


class ScaleInverted(Fused):
    def scaled(self, x: Tensor, scale: Tensor) -> Tensor:
        return x * scale


class ScaleDropped(Fused):
    def scaled(self, x: Tensor, scale: Tensor) -> Tensor:
        return x


class SaturatesEarly(Fused):
    def cast(self, x: Tensor) -> Tensor:
        return super().cast(x.clamp(-240, 240))


class OverflowGivesNan(Fused):
    def cast(self, x: Tensor) -> Tensor:
        return super().cast(x.masked_fill(x.abs() > 464, torch.nan))


class SubnormalsFlushed(Fused):
    def cast(self, x: Tensor) -> Tensor:
        return super().cast(x * (x.abs() >= 2.0**-6))


class CastTruncates(Fused):
    def cast(self, x: Tensor) -> Tensor:
        return super().cast((x.view(torch.int32) & -(2**20)).view(torch.float32))


class PaddingWrapsRound(Fused):
    def write(self, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
        super().write(cache, rows, slots % (cache.shape[0] * cache.shape[1]))


class SlotZeroSkipped(Fused):
    def write(self, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
        super().write(cache, rows, slots - (slots == 0).long())


class CacheTakenForDense(Fused):
    def write(self, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
        super().write(as_contiguous(cache), rows, slots)


class PageRowByMask(Fused):
    def write(self, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
        page = cache.shape[1]
        super().write(cache, rows, torch.where(slots < 0, slots, slots // page * page + (slots & (page - 1))))


class HeadsPast32Unstored(Fused):
    def write(self, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
        super().write(cache[:, :, :32], rows[:, :32], slots)


class KeysStoredUnrotated(Fused):
    def stored(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return k, v


class ValuesRotated(Fused):
    def stored(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.rotated(k, self.call), self.rotated(v, self.call) if v.shape == k.shape else v


class FusedSineFlipped(Fused):
    def turn(self, u: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return super().turn(u, v, Call(call.cos, -call.sin))


class FusedPairsNeighbours(Fused):
    def channels(self, x: Tensor, call: Call) -> tuple[slice, slice]:
        return super().channels(x, Call(call.cos, call.sin, interleaved=True))


class OneUnitScaleForBoth(Fused):
    def scales(self, of_k: Tensor, of_v: Tensor) -> tuple[Tensor, Tensor]:
        return of_k, torch.where(of_k == 1, of_k, of_v)


class PageIn16Bits(Fused):
    def write(self, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
        page = cache.shape[1]
        super().write(cache, rows, torch.where(slots < 0, slots, slots % (2**16 * page)))
