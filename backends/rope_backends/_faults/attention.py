"""Faults in a kernel that rotates q and k, appends k and v to paged caches, and attends over them."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import rope_bench
from rope_backends._faults._rotation import Call, Rotation, variant

_TILE = 32


@rope_bench.kernel(attends=True)
class Attention(Rotation):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        cache_seqlens: Tensor,
        block_table: Tensor,
        cos: Tensor,
        sin: Tensor,
        causal: bool,
        softmax_scale: float,
    ) -> Tensor:
        self.tables, self.causal = (cos, sin), causal
        block_table = self.pages(block_table)
        own = self.lengths(cache_seqlens)[:, None] + torch.arange(q.shape[1], device=q.device)
        where = self.located(block_table.long(), own, k_cache.shape[1])
        k_cache[where], v_cache[where] = self.rotated(k, self.at(self.key_positions(own))), v
        keys, values = (cache[block_table.long()].flatten(1, 2) for cache in (k_cache, v_cache))
        places = torch.arange(keys.shape[1], device=q.device)
        read = self.key_heads(torch.arange(q.shape[2], device=q.device), k.shape[2])
        heads_first = (
            x.transpose(1, 2) for x in (self.queries(q, own), self.keys(keys)[:, :, read], values[:, :, read])
        )
        seen = places <= self.last_seen(own)[:, None, :, None]
        return self.attended(*heads_first, seen=seen, scale=softmax_scale).transpose(1, 2).to(q.dtype)

    def at(self, positions: Tensor) -> Call:
        cos, sin = (table[positions.clamp(0, len(table) - 1)][:, :, None].float() for table in self.tables)
        return Call(cos, sin)

    def pages(self, block_table: Tensor) -> Tensor:
        return block_table

    def lengths(self, cache_seqlens: Tensor) -> Tensor:
        return cache_seqlens.long()

    def located(self, pages: Tensor, places: Tensor, page: int) -> tuple[Tensor, Tensor]:
        return pages.gather(1, places // page), places % page

    def key_positions(self, own: Tensor) -> Tensor:
        return own

    def queries(self, q: Tensor, own: Tensor) -> Tensor:
        return self.rotated(q, self.at(own))

    def keys(self, cached: Tensor) -> Tensor:
        return cached

    def key_heads(self, heads: Tensor, count: int) -> Tensor:
        return heads // (len(heads) // count)

    def last_seen(self, own: Tensor) -> Tensor:
        return own if self.causal else own[:, -1:]

    def attended(self, *qkv: Tensor, seen: Tensor, scale: float) -> Tensor:
        q, keys, values = (x.float() for x in qkv)
        return (q @ keys.mT * scale).masked_fill(~seen, -torch.inf).softmax(-1) @ values


backend = partial(variant, Attention)


class AttentionInTiles(Attention):
    """As flash-attention: a running softmax, whose weights are rounded to the tensors' dtype."""

    def attended(self, *qkv: Tensor, seen: Tensor, scale: float) -> Tensor:
        q, keys, values = (x.float() for x in qkv)
        top, total = q.new_full((*q.shape[:3], 1), -torch.inf), q.new_zeros(())
        output = total
        for tile in (slice(first, first + _TILE) for first in range(0, keys.shape[2], _TILE)):
            scores = (q @ keys[:, :, tile].mT * scale).masked_fill(~seen[..., tile], -torch.inf)
            earlier, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
            weights, fade = (scores - top).exp(), (earlier - top).exp()
            total = total * fade + weights.sum(-1, keepdim=True)
            output = output * fade + weights.to(qkv[0].dtype).float() @ values[:, :, tile]
        return output / total


class UnmaskedQueriesShareARow(Attention):
    def queries(self, q: Tensor, own: Tensor) -> Tensor:
        return super().queries(q, own if self.causal else own[:, :1])


class HiddenQueriesOneAhead(Attention):
    def queries(self, q: Tensor, own: Tensor) -> Tensor:
        return super().queries(q, own + 1)


class HiddenSlowPairsStill(Attention):
    def queries(self, q: Tensor, own: Tensor) -> Tensor:
        call = self.at(own)
        slow = call.cos.shape[-1] * 7 // 8
        call.cos[..., slow:], call.sin[..., slow:] = 1, 0
        return self.rotated(q, call)


class HiddenPairsNeighbours(Attention):
    def queries(self, q: Tensor, own: Tensor) -> Tensor:
        return self.rotated(q, replace(self.at(own), interleaved=True))


class HiddenSineFlipped(Attention):
    def queries(self, q: Tensor, own: Tensor) -> Tensor:
        call = self.at(own)
        return self.rotated(q, replace(call, sin=-call.sin))


class NewKeysTurnByIndex(Attention):
    def key_positions(self, own: Tensor) -> Tensor:
        return own - own[:, :1]


class CachedKeysRotatedAgain(Attention):
    def keys(self, cached: Tensor) -> Tensor:
        return self.rotated(cached, self.at(torch.arange(cached.shape[1], device=cached.device)[None]))


class AppendStaysInItsPage(Attention):
    def located(self, pages: Tensor, places: Tensor, page: int) -> tuple[Tensor, Tensor]:
        return pages.gather(1, places[:, :1] // page).expand_as(places), places % page


class LengthsKept(Attention):
    def lengths(self, cache_seqlens: Tensor) -> Tensor:
        kept: Tensor = vars(cache_seqlens).setdefault("kept", cache_seqlens.long())
        return kept


class MaskFromTheTopLeft(Attention):
    def last_seen(self, own: Tensor) -> Tensor:
        return super().last_seen(own - own[:, :1] if self.causal else own)


class KeyHeadsAlternate(Attention):
    def key_heads(self, heads: Tensor, count: int) -> Tensor:
        return heads % count


class BlockTableTakenForDense(Attention):
    def pages(self, block_table: Tensor) -> Tensor:
        return block_table.as_strided(block_table.shape, (block_table.shape[1], 1))
