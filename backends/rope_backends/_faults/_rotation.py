"""The rotation that the torch bases share, in steps that a fault can override."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rope_bench import Backend, as_backend


@dataclass(frozen=True)
class Call:
    """cos and sin are float32, and broadcast against [batch, seq, heads, pairs]."""

    cos: Tensor
    sin: Tensor
    interleaved: bool = False
    start: int = 0
    inplace: bool = False


class Rotation:
    def rotated(self, x: Tensor, call: Call) -> Tensor:
        first, second = self.channels(x, call)
        u, v = (self.load(x)[..., part].to(torch.float32, copy=True) for part in (first, second))
        out = self.destination(x, call)
        out[..., first], out[..., second] = (self.rounded(y, x.dtype) for y in self.turn(u, v, call))
        return out

    def channels(self, x: Tensor, call: Call) -> tuple[slice, slice]:
        pairs, start = call.cos.shape[-1], call.start
        if call.interleaved:
            return slice(start, start + 2 * pairs, 2), slice(start + 1, start + 2 * pairs, 2)
        return slice(start, start + pairs), slice(start + pairs, start + 2 * pairs)

    def load(self, x: Tensor) -> Tensor:
        return x

    def turn(self, u: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        return u * call.cos - v * call.sin, u * call.sin + v * call.cos

    def rounded(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        return y.to(dtype)

    def destination(self, x: Tensor, call: Call) -> Tensor:
        return x if call.inplace else x.clone()


def looked_up(cos_sin_cache: Tensor, positions: Tensor) -> Call:
    cos, sin = cos_sin_cache[positions][:, :, None].chunk(2, -1)
    return Call(cos, sin)


def variant(base: type[Any], fault: str | None) -> Backend:
    """The base itself, or its subclass that is named for the fault: SineFlipped for sine-flipped."""
    kind = getattr(sys.modules[base.__module__], fault.title().replace("-", "")) if fault else base
    return as_backend(kind())


def as_contiguous(x: Tensor) -> Tensor:
    """What a kernel sees that takes the address of x and ignores its strides."""
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())
