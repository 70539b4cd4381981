"""The caches and the slots. A result is read back from its slots, and all else must be as it was."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from rope_bench._cases.case import Case
from rope_bench._operands.layouts import Placement, dense, dense_strides, laid_out
from rope_bench._operands.memory import bits
from rope_bench._operands.operand import Operand, Piece, Role, constant
from rope_bench._results.records import Symptom
from rope_bench._stages.stage import Evidence, Result, Stage, rounded_once
from rope_bench._stages.store.spec import SHARED_ROWS, page_count

# What a cache holds beforehand. Every dtype has these, and a kernel may pass them through a wider one.
FILLERS = {"k": 208.0, "v": -176.0}
_AS_FOR_Q = {"dense": "contiguous", "sparse": "sparse-batch"}
_CHECKED_AT_ONCE = 2**20


class Store(Stage):
    name = "store"
    follows = ("slots",)

    @cached_property
    def slots(self) -> torch.Tensor:
        case, tokens = self.case, self.case.batch * self.case.seq
        random, pages = np.random.RandomState([tokens, case.page, self.draw.slots]), page_count(case)
        if case.slot_order == "all-padding":
            slots = np.full(tokens, -1)
        elif case.slot_order == "scattered":
            # The last slot is mostly left free beside padding, so that a -1 that wraps round to it shows.
            last = pages * case.page - 1
            ends = [0] if case.padding != "none" and tokens % 5 else [last, 0]
            slots = random.permutation(np.append(ends, 1 + random.permutation(last - 1))[:tokens])
        else:
            slots = (random.permutation(pages)[:, None] * case.page + np.arange(case.page)).flatten()[:tokens]
        if case.padding != "none" and tokens > 1:
            slots[np.append(random.random_sample(tokens - 1) < 0.2, True) & (np.arange(tokens) > 0)] = -1
        return torch.from_numpy(slots.astype(np.int64)).to(self.device)

    def operands(self, earlier: Mapping[str, Operand]) -> Iterator[Operand]:
        case = self.case
        # For each operand that it pages: the result that it holds, and its filler.
        self._paged = {f"{name}_cache": (name, FILLERS[name]) for name in case.store}
        yield from self._own_operands
        for operand in earlier.values():
            if operand.beside and operand.beside in case.store:
                self._paged[operand.name] = operand.name, FILLERS[operand.beside]
                view = dense((page_count(case), case.page, *operand.placement.shape[2:]))
                yield self._cache(operand.name, operand.dtype, view, "")
        # k's result counts in the cache alone.
        yield replace(earlier["k"], needed=partial(int, earlier["k"].size))
        if "k_out" in earlier:
            yield replace(earlier["k_out"], needed=None)

    @cached_property
    def _own_operands(self) -> list[Operand]:
        case, tokens = self.case, self.case.batch * self.case.seq
        operands = [constant("slots", torch.int64, (tokens,), lambda: self.slots, lambda: tokens, "slots")]
        for name, (buffer, view) in place_caches(case, (page_count(case), case.page), case.store).items():
            dtype = torch.float8_e4m3fn if name in case.fp8 else getattr(torch, case.dtype)
            operands.append(self._cache(f"{name}_cache", dtype, view, buffer))
        return operands

    def _cache(self, name: str, dtype: torch.dtype, view: Placement, buffer: str) -> Operand:
        filler, width = torch.tensor(self._paged[name][1], device=self.device).to(dtype), view.shape[-1]
        values, stored = partial(_filled, filler, width), partial(self._stored_elements, width)
        return Operand(name, Role.WRITTEN, dtype, view, values, stored, buffer)

    def _stored_elements(self, width: int) -> int:
        return int((self.slots >= 0).sum()) * self.case.k_heads * width

    def results(self, earlier: Mapping[str, Result]) -> Iterator[Result]:
        case, holders = self.case, {name: holder for holder, (name, _) in self._paged.items()}
        for result in earlier.values():
            if cached := result.name in holders:
                result = replace(result, holder=holders[result.name], returned=False, gathered=self.at_slots)
            if case.padding == "token" or (case.padding == "store" and cached):
                gathered = partial(self._without_padding, result)
                result = replace(result, gathered=gathered, unjudged=self._padded_in)
            yield result

    def _padded(self, device: torch.device) -> torch.Tensor:
        return (self.slots < 0).view(self.case.batch, self.case.seq, 1, 1).to(device)

    @cached_property
    def _places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's page, and its row there."""
        slots = self.slots.clamp(min=0).view(self.case.batch, self.case.seq)
        return slots // self.case.page, slots % self.case.page

    def at_slots(self, cache: torch.Tensor) -> torch.Tensor:
        return bits(cache)[tuple(index.to(cache.device) for index in self._places)].view(cache.dtype)

    def _without_padding(self, result: Result, holder: torch.Tensor) -> torch.Tensor:
        """With zeros for what may hold anything, so that two calls can be compared bit for bit."""
        return bits(result.gathered(holder)).masked_fill(self._padded(holder.device), 0).view(holder.dtype)

    def _padded_in(self, piece: Piece) -> torch.Tensor:
        return self._padded(self.device)[piece.index[:2]]

    def side_effects(
        self, tensors: Mapping[str, torch.Tensor], results: Mapping[str, Result], evidence: Evidence
    ) -> dict[Symptom, str]:
        found = {}
        if self.case.inplace and (held := self._in_live_keys(tensors["k"], results["k"], evidence)):
            found[Symptom.LIVE_KEYS] = f"stores k rightly, but leaves in the tensor k {held}"
        for name in self._paged:
            if stray := self._stray_write(name, tensors[name]):
                return found | {Symptom.STRAY: stray}
        return found

    def _in_live_keys(self, k: torch.Tensor, stored: Result, evidence: Evidence) -> str:
        """In place, k itself must hold its result too, unscaled. Words for what it holds if not."""
        path = tuple(stage for stage in stored.path if not stage.casts)
        # Unless it declares otherwise, slot -1 skips only the store.
        unjudged = stored.unjudged if self.case.padding == "token" else None
        result = replace(stored, path=path, rule=rounded_once, unjudged=unjudged)
        return held_in_place(k, result, evidence, may_stay=evidence.contract.keys == "cache")

    def _stray_write(self, name: str, cache: torch.Tensor) -> str:
        slots = self.slots[self.slots >= 0]
        filler = bits(torch.tensor(self._paged[name][1]).to(cache.dtype)).item()
        parts = bits(cache).split(max(1, 2**26 // max(cache[0].numel(), 1)))
        changed = torch.cat([(part != filler).flatten(2).any(2) for part in parts]).flatten()
        stray = changed.index_fill(0, slots.to(cache.device), False).nonzero().flatten().tolist()
        if not stray:
            return ""
        if stray == [len(changed) - 1] and len(slots) < len(self.slots):
            return f"writes slot -1 to the last page of {name}"
        page, row = divmod(stray[0], self.case.page)
        return f"changes row {row} of page {page} in {name}, which is no token's slot"


STAGE = Store


def held_in_place(x: torch.Tensor, result: Result, evidence: Evidence, may_stay: bool) -> str:
    """Words for what an input holds after a call, unless that is its result."""
    for piece in result.pieces(_CHECKED_AT_ONCE):
        before = evidence.inputs(piece)
        live = evidence._replace(outputs=partial(_part_of, x, before.device))
        right = (result.compare(piece, live).ratio <= 1).all(-1)
        kept = (bits(live.outputs(piece)) == bits(before)).all(-1)
        if not (right | kept).all():
            return "neither its result nor what it held"
        if not (may_stay or right.all()):
            return "what it held, and not its result"
    return ""


def _part_of(x: torch.Tensor, device: torch.device, piece: Piece) -> torch.Tensor:
    return x[piece.index].to(device)


def _filled(filler: torch.Tensor, width: int, piece: Piece) -> torch.Tensor:
    return filler.expand(*(part.stop - part.start for part in piece.index), width)


def place_caches(case: Case, pages: tuple[int, int], names: str) -> dict[str, tuple[str, Placement]]:
    """For each of k and v that is named: its buffer's name, and its view of [*pages, k_heads, width]."""
    rows, layout = (*pages, case.k_heads), case.cache_layout
    widths = {name: case.v_dim or case.head_dim if name == "v" else case.head_dim for name in names}
    if layout not in SHARED_ROWS:
        return {
            name: ("", laid_out((*rows, width), _AS_FOR_Q.get(layout, layout)))
            for name, width in widths.items()
        }
    strides, first = dense_strides((*rows, sum(widths.values()))), layout[0]
    return {
        name: ("kv", Placement((*rows, width), strides, 0 if name == first else widths[first]))
        for name, width in widths.items()
    }
