"""Faults in a kernel with full-width tables and a backward pass of its own."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import rope_bench
from rope_backends._faults._rotation import as_contiguous, variant


def _swapped(x: Tensor) -> Tensor:
    """(u, v) → (-v, u)"""
    u, v = x.chunk(2, -1)
    return torch.cat([-v, u], -1)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: "FullWidth", x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.backward_pass = partial(kernel.backward, cos=cos, sin=sin)
        return kernel.forward_pass(x, cos, sin).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        return None, ctx.backward_pass(gradient).to(gradient.dtype), None, None


@rope_bench.kernel(tables="full", partial=False, backward=True)
class FullWidth:
    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos, sin = (self.table(table)[:, :, None].float() for table in (cos, sin))
        result: Tensor = _Differentiable.apply(self, self.tracked(x), cos, sin)  # type: ignore[no-untyped-call]
        return result

    def table(self, table: Tensor) -> Tensor:
        return table

    def tracked(self, x: Tensor) -> Tensor:
        return x

    def forward_pass(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return x * cos + _swapped(x) * sin

    def backward(self, gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return gradient * cos - _swapped(gradient * sin)


backend = partial(variant, FullWidth)


class OneTableHalf(FullWidth):
    def table(self, table: Tensor) -> Tensor:
        return table[..., : table.shape[-1] // 2].repeat(1, 1, 2)


class NoGradient(FullWidth):
    def tracked(self, x: Tensor) -> Tensor:
        return x.detach()


class BackwardTurnsForward(FullWidth):
    def backward(self, gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return super().backward(gradient, cos, -sin)


class BackwardSineAfterSwap(FullWidth):
    def backward(self, gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return gradient * cos - _swapped(gradient) * sin


class ExpandedGradient(FullWidth):
    def backward(self, gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return super().backward(as_contiguous(gradient) if gradient.stride(1) == 0 else gradient, cos, sin)


class BackwardTakesLatestTables(FullWidth):
    def forward_pass(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        self.latest = cos, sin
        return super().forward_pass(x, cos, sin)

    def backward(self, gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return super().backward(gradient, *self.latest)


class BackwardNegatesSavedSine(FullWidth):
    def table(self, table: Tensor) -> Tensor:
        return table.clone()

    def backward(self, gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return gradient * cos + _swapped(gradient * sin.neg_())


class GradientSaturates(FullWidth):
    def backward(self, gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        largest = torch.finfo(gradient.dtype).max
        return super().backward(gradient, cos, sin).clamp(-largest, largest)


class KeptUnderInferenceMode(FullWidth):
    @cached_property
    def one(self) -> Tensor:
        return torch.ones(())

    def tracked(self, x: Tensor) -> Tensor:
        return x * self.one


class KeptOutsideInferenceMode(KeptUnderInferenceMode):
    def __init__(self) -> None:
        self.one = torch.ones(())


class GradientsBatchRowsTakenForDense(FullWidth):
    def backward(self, gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if len(gradient) and gradient[0].is_contiguous() and gradient.stride(0) < 2**30:
            gradient = as_contiguous(gradient) if gradient.stride(0) > gradient[0].numel() else gradient
        return super().backward(gradient, cos, sin)
