"""An append, and attention over its caches, in plain eager PyTorch. No length is read on the host."""

import torch
from torch import Tensor

from rope_backends._operands import Operands
from rope_backends._torch_chain import TorchChain, wide_copy
from rope_backends._torch_rotation import rotate_eagerly
from rope_bench import Job


class TorchAppend(TorchChain):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        case, device = job.case, job.q.device
        self._lengths, self._k_cache, self._v_cache = job.cache_seqlens, job.k_cache, job.v_cache
        self._rows_of = torch.arange(case.batch, device=device)[:, None]
        self._pages = job.block_table if case.paged else self._rows_of
        self._places = torch.arange(self._pages.shape[1] * job.k_cache.shape[1], device=device)
        self._index = torch.arange(case.seq, device=device) - (0 if case.append == "kv" else case.seq)
        self._scale = getattr(job, "softmax_scale", None)

    def forward(self) -> None:
        case, o = self._case, self._operands
        positions = self._lengths[:, None] + self._index
        if case.append == "kv":
            page = self._k_cache.shape[1]
            where = self._pages[self._rows_of, positions // page], positions % page
            k = self._turned("k", o.k, positions if case.cache_holds == "rotated" else None)
            self._k_cache[where], self._v_cache[where] = k.to(o.k.dtype), self._own["v"]
        one_row = case.unmasked_queries == "one-row" and not case.causal
        q = self._turned("q", o.q, positions[:, :1] if one_row else positions)
        o.q_out.copy_(q if self._scale is None else self._attended(q, positions))

    def _turned(self, name: str, given: Tensor, positions: Tensor | None) -> Tensor:
        case, x = self._case, wide_copy(given)
        if case.norm != "none" and case.norm_place == "before":
            x = self._normed(name, x)
        if positions is not None:
            rotate_eagerly(self._rotation(x, positions))
        return self._normed(name, x) if case.norm_place == "after" else x

    def _rotation(self, x: Tensor, positions: Tensor) -> Operands:
        o = self._operands._replace(q=x, q_out=x, k=x[:0], k_out=x[:0])
        if self._case.source in ("position-table", "angles"):
            return o._replace(positions=positions[None])
        tables = {name: getattr(o, name) for name in ("cos", "sin", "second_cos", "second_sin")}
        return o._replace(**{n: t[:, : positions.shape[1]] for n, t in tables.items() if t is not None})

    def _attended(self, q: Tensor, positions: Tensor) -> Tensor:
        case = self._case
        keys, values = (
            wide_copy(cache[self._pages].flatten(1, 2)) for cache in (self._k_cache, self._v_cache)
        )
        if case.cache_holds == "unrotated":
            rotate_eagerly(self._rotation(keys, self._places[None]))
        scores = torch.einsum("bshgd,bnhd->bhgsn", q.unflatten(2, (case.k_heads, -1)) * self._scale, keys)
        last = positions if case.causal else positions[:, -1:]
        scores.masked_fill_(self._places > last[:, None, None, :, None], -torch.inf)
        return torch.einsum("bhgsn,bnhd->bshgd", scores.softmax(-1), values).flatten(2, 3)
