"""Faults in a LayerNorm with float32 weights and biases, which follows the rotation."""

from functools import partial

import torch
from torch import Tensor

import rope_bench
from rope_backends._faults._rotation import Call, Rotation, looked_up, variant


@rope_bench.kernel(centred=True, norm_place="after", weight_dtype="float32", table_dtype="float32")
class LayerNorm(Rotation):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        cos_sin_cache: Tensor,
        positions: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        q_bias: Tensor,
        k_bias: Tensor,
        eps: float,
    ) -> list[Tensor]:
        self.call, self.eps, self.dtype = (
            looked_up(cos_sin_cache, positions),
            eps,
            q.dtype,
        )
        parts = zip((q, k), (q_weight, k_weight), self.biases(q_bias, k_bias), strict=True)
        return [self.chain(x.float(), weight, bias).to(x.dtype) for x, weight, bias in parts]

    def biases(self, of_q: Tensor, of_k: Tensor) -> tuple[Tensor, Tensor]:
        return of_q, of_k

    def chain(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self.affine(self.normed(self.rotated(x, self.call)), weight, bias)

    def normed(self, x: Tensor) -> Tensor:
        return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(self.variance(x) + self.eps)

    def variance(self, x: Tensor) -> Tensor:
        return (x - x.mean(-1, keepdim=True)).square().mean(-1, keepdim=True)

    def affine(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return x * weight + bias


backend = partial(variant, LayerNorm)


class VarianceInOnePass(LayerNorm):
    def variance(self, x: Tensor) -> Tensor:
        return (x.square().mean(-1, keepdim=True) - x.mean(-1, keepdim=True).square()).clamp(min=0)


class VarianceUnbiased(LayerNorm):
    def variance(self, x: Tensor) -> Tensor:
        return super().variance(x) * x.shape[-1] / (x.shape[-1] - 1)


class MeanKept(LayerNorm):
    def normed(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)


class BiasBeforeTheWeight(LayerNorm):
    def affine(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return (x + bias) * weight


class KeysTakeQueryBias(LayerNorm):
    def biases(self, of_q: Tensor, of_k: Tensor) -> tuple[Tensor, Tensor]:
        return of_q, of_q


class WeightsNarrowed(LayerNorm):
    def affine(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return x * weight.to(self.dtype) + bias.to(self.dtype)


class NormComesFirst(LayerNorm):
    def chain(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self.rotated(self.affine(self.normed(x), weight, bias), self.call)


class SineFlippedBeforeTheNorm(LayerNorm):
    def turn(self, u: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return super().turn(u, v, Call(call.cos, -call.sin))
