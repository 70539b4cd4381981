"""Faults that belong to a form of call: packed QKV, ragged batches, narrow ids, one cache, angles."""

from functools import partial

import torch
from torch import Tensor

import rope_bench
from rope_backends._faults._rotation import Call, Rotation, variant


@rope_bench.kernel(order="flat", position_dtypes=("int64", "int32"))
class Packed(Rotation):
    def __call__(
        self,
        qkv: Tensor,
        cos_sin_cache: Tensor,
        cu_seqlens: Tensor,
        offsets: Tensor,
        heads: int,
        k_heads: int,
        head_dim: int,
    ) -> None:
        tokens = torch.arange(len(qkv), device=qkv.device)
        starts = self.starts(cu_seqlens)
        own = torch.searchsorted(starts, tokens, right=True) - 1
        rows = (tokens - starts[own] + self.loaded(offsets)[own]).clamp(0, len(cos_sin_cache) - 1)
        x = qkv.unflatten(1, (heads + 2 * k_heads, head_dim))[:, : self.rotated_heads(heads, k_heads)]
        self.rotated(x, Call(*self.factors(cos_sin_cache[rows][:, None].float()), inplace=True))

    def starts(self, cu_seqlens: Tensor) -> Tensor:
        return cu_seqlens

    def loaded(self, offsets: Tensor) -> Tensor:
        return offsets

    def rotated_heads(self, heads: int, k_heads: int) -> int:
        return heads + k_heads

    def factors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        pairs = rows.shape[-1] // 2
        return rows[..., :pairs], rows[..., pairs:]


backend = partial(variant, Packed)


class ValuesRotatedToo(Packed):
    def rotated_heads(self, heads: int, k_heads: int) -> int:
        return heads + 2 * k_heads


class EmptySequenceLost(Packed):
    def starts(self, cu_seqlens: Tensor) -> Tensor:
        starts: Tensor = cu_seqlens.unique()
        return starts


class NarrowIdsReadAsWide(Packed):
    def loaded(self, offsets: Tensor) -> Tensor:
        # Steps of eight bytes, kept inside the tensor.
        return offsets if offsets.dtype == torch.int64 else offsets.repeat(2)[::2]


class CacheHalvesSwapped(Packed):
    def factors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return super().factors(rows)[::-1]


@rope_bench.kernel(order="sbhd")
class TokensFirst(Rotation):
    def __call__(self, x: Tensor, freqs: Tensor) -> Tensor:
        angles = self.angles(freqs[: len(x), None, None])
        return self.rotated(x, Call(angles.cos(), angles.sin()))

    def angles(self, freqs: Tensor) -> Tensor:
        return freqs


class GivenAnglesInHalf(TokensFirst):
    def angles(self, freqs: Tensor) -> Tensor:
        return freqs.half().float()


class TokensFirstTakenForBatchFirst(TokensFirst):
    def load(self, x: Tensor) -> Tensor:
        seq, batch, heads, width = x.shape
        dense = x.is_contiguous() and x.numel()
        return x.view(batch, seq, heads, width).transpose(0, 1) if dense else x
