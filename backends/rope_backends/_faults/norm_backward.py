"""Faults in the hand-written backward pass of an RMSNorm and a rotation."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

import rope_bench
from rope_backends._faults._rotation import Call, Rotation, looked_up, variant


class _NormAndRotation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, kernel: "NormBackward", call: Call, eps: float
    ) -> Tensor:
        reciprocal = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight)
        ctx.kernel, ctx.call, ctx.reciprocal = kernel, call, reciprocal
        return kernel.rotated(x.float() * reciprocal * weight.float(), call).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), kernel = ctx.saved_tensors, ctx.kernel
        normed = kernel.recovered(x.float() * ctx.reciprocal, weight.float())
        turned = kernel.turned_back(gradient.float(), ctx.call)
        of_x = ctx.reciprocal * kernel.projected(
            turned, kernel.applied(weight, ctx.needs_input_grad[1]), normed
        )
        of_weight = kernel.summed(kernel.terms(turned, gradient.float(), normed), x.dtype)
        return of_x.to(x.dtype), of_weight.to(x.dtype), None, None, None


@rope_bench.kernel(table_dtype="float32")
class NormBackward(Rotation):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        cos_sin_cache: Tensor,
        positions: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        eps: float,
    ) -> list[Tensor]:
        call, apply = looked_up(cos_sin_cache, positions), cast(Any, _NormAndRotation).apply
        q, k = self.inputs(q, k)
        return [apply(x, weight, self, call, eps) for x, weight in ((q, q_weight), (k, k_weight))]

    def inputs(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return q, k

    def recovered(self, normed: Tensor, weight: Tensor) -> Tensor:
        return normed

    def applied(self, weight: Tensor, is_trained: bool) -> Tensor:
        return weight.float()

    def turned_back(self, gradient: Tensor, call: Call) -> Tensor:
        return self.rotated(gradient, Call(call.cos, -call.sin))

    def projected(self, turned: Tensor, weight: Tensor, normed: Tensor) -> Tensor:
        return turned * weight - normed * (turned * weight * normed).mean(-1, keepdim=True)

    def terms(self, turned: Tensor, gradient: Tensor, normed: Tensor) -> Tensor:
        return (turned * normed).flatten(0, 2)

    def summed(self, terms: Tensor, dtype: torch.dtype) -> Tensor:
        return terms.sum(0)


backend = partial(variant, NormBackward)


class SumInAnyOrder(NormBackward):
    def summed(self, terms: Tensor, dtype: torch.dtype) -> Tensor:
        return terms[torch.randperm(len(terms), device=terms.device)].sum(0)


class ProjectionLeftOut(NormBackward):
    def projected(self, turned: Tensor, weight: Tensor, normed: Tensor) -> Tensor:
        return turned * weight


class WeightAppliedLast(NormBackward):
    def projected(self, turned: Tensor, weight: Tensor, normed: Tensor) -> Tensor:
        return super().projected(turned, torch.ones_like(weight), normed) * weight


class WeightGradientUnrotated(NormBackward):
    def terms(self, turned: Tensor, gradient: Tensor, normed: Tensor) -> Tensor:
        return super().terms(gradient, gradient, normed)


class LastBlockUnsummed(NormBackward):
    def summed(self, terms: Tensor, dtype: torch.dtype) -> Tensor:
        return terms[: len(terms) // 256 * 256 or None].sum(0)


class PartialSumsNarrowed(NormBackward):
    def summed(self, terms: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.stack([block.sum(0).to(dtype) for block in terms.split(4)]).float().sum(0)


class GradientNotTurnedBack(NormBackward):
    def turned_back(self, gradient: Tensor, call: Call) -> Tensor:
        return self.rotated(gradient, call)


class FrozenWeightLeftOut(NormBackward):
    def applied(self, weight: Tensor, is_trained: bool) -> Tensor:
        return weight.float() if is_trained else torch.ones_like(weight).float()


class KeysFrozenWithQueries(NormBackward):
    def inputs(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return q, k if q.requires_grad else k.detach()


class NormedInputFromTheOutput(NormBackward):
    def recovered(self, normed: Tensor, weight: Tensor) -> Tensor:
        return normed * weight / weight
