"""The caches and the slots. A result is read back from its slots, and all else must be as it was."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rope_bench._cases.case import page_count
from rope_bench._operands.memory import bits
from rope_bench._operands.operand import Operand, Piece, Role, constant
from rope_bench._stages.explanation import Explanation
from rope_bench._stages.stage import Bounded, Contract, Remedy, Stage
from rope_bench._stages.store.layouts import place_caches

if TYPE_CHECKING:
    from rope_bench._stages.observation import Observation

# What a cache holds beforehand. Every dtype has these, and a kernel may pass them through a wider one.
FILLERS = {"k": 208.0, "v": -176.0}


class Store(Stage):
    parameters = ("v", "k_cache", "v_cache", "slots")

    @classmethod
    def axes_for(cls, names: Collection[str], options: Mapping[str, Any]) -> dict[str, tuple[object, ...]]:
        with_v = "v_cache" in names
        if (
            "k_cache" not in names
            or "slots" not in names
            or ("qkv" not in names and with_v != ("v" in names))
        ):
            raise ValueError("a store takes k_cache and slots, and v with v_cache or neither")
        axes = {
            "store": ("kv" if with_v else "k",),
            "padding": tuple(dict.fromkeys((options["padding"], "none"))),
        }
        return axes | ({"v_dim": (0,)} if "qkv" in names else {})

    def holders(self) -> dict[str, str]:
        return {name: f"{name}_cache" for name in self.case.store}

    @cached_property
    def slots(self) -> torch.Tensor:
        case, tokens = self.case, self.case.batch * self.case.seq
        random, pages = np.random.RandomState([tokens, case.page, self.draw.slots]), page_count(case)
        if case.slot_order == "scattered":
            # The last slot is mostly left free beside padding, so that a -1 that wraps round to it shows.
            last = pages * case.page - 1
            ends = [last, 0][case.padding != "none" and tokens % 5 > 0 :]
            slots = random.permutation(np.append(ends, 1 + random.permutation(last - 1))[:tokens])
        else:
            slots = (random.permutation(pages)[:, None] * case.page + np.arange(case.page)).flatten()[:tokens]
        if case.padding != "none" and tokens > 1:
            slots[np.append(random.random_sample(tokens - 1) < 0.2, True) & (np.arange(tokens) > 0)] = -1
        return torch.from_numpy(slots.astype(np.int64)).to(self.device)

    def operands(self, earlier: Mapping[str, Operand]) -> Iterator[Operand]:
        yield from self._own_operands
        # k's result counts in the cache alone.
        yield replace(earlier["k"], needed=partial(int, earlier["k"].size))
        if "k_out" in earlier:
            yield replace(earlier["k_out"], needed=None)

    @cached_property
    def _own_operands(self) -> list[Operand]:
        case, tokens = self.case, self.case.batch * self.case.seq
        operands = [constant("slots", torch.int64, (tokens,), lambda: self.slots, lambda: tokens)]
        for name, (buffer, view) in place_caches(case).items():
            dtype = torch.float8_e4m3fn if name in case.fp8 else getattr(torch, case.dtype)
            filler = torch.tensor(FILLERS[name], device=self.device).to(dtype)
            values = partial(_filled, filler, view.shape[-1])
            stored = partial(self._stored_elements, view.shape[-1])
            operands.append(Operand(f"{name}_cache", Role.WRITTEN, dtype, view, values, stored, buffer))
        return operands

    def _stored_elements(self, width: int) -> int:
        return int((self.slots >= 0).sum()) * self.case.k_heads * width

    def step(self, piece: Piece, given: Bounded, contract: Contract) -> Bounded:
        return given

    def _skips(self, name: str) -> bool:
        """Whether a padding token has no result in this tensor."""
        return self.case.padding == "token" or (self.case.padding == "store" and name in self.case.store)

    def padded(self, device: torch.device) -> torch.Tensor:
        return (self.slots < 0).view(self.case.batch, self.case.seq, 1, 1).to(device)

    @cached_property
    def _places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's page, and its row there."""
        slots = self.slots.clamp(min=0).view(self.case.batch, self.case.seq)
        return slots // self.case.page, slots % self.case.page

    def gathered(self, name: str, holder: torch.Tensor) -> torch.Tensor:
        case, words = self.case, bits(holder)
        if name in case.store:
            words = words[tuple(index.to(holder.device) for index in self._places)]
        return (words.masked_fill(self.padded(holder.device), 0) if self._skips(name) else words).view(
            holder.dtype
        )

    def unjudged(self, piece: Piece) -> torch.Tensor | None:
        return self.padded(self.device)[piece.index[:2]] if self._skips(piece.tensor) else None

    def spoiled(self, tensors: Mapping[str, torch.Tensor]) -> str:
        case, slots = self.case, self.slots[self.slots >= 0]
        for name in case.store:
            cache = tensors[f"{name}_cache"]
            filler = bits(torch.tensor(FILLERS[name]).to(cache.dtype)).item()
            step = max(1, 2**26 // max(cache[0].numel(), 1))
            changed = torch.cat(
                [(part != filler).flatten(2).any(2) for part in bits(cache).split(step)]
            ).flatten()
            if len(
                stray := changed.index_fill(0, slots.to(cache.device), False).nonzero().flatten().tolist()
            ):
                if stray == [len(changed) - 1] and len(slots) < len(self.slots):
                    return f"writes slot -1 to the last page of {name}_cache"
                page, row = divmod(stray[0], case.page)
                return f"changes row {row} of page {page} in {name}_cache, which is no token's slot"
        return ""

    def skips_slot_0(self, seen: "Observation") -> bool:
        """Some engines keep that slot for padding."""
        name = seen.piece.tensor
        slots = self.slots.view(self.case.batch, self.case.seq)[seen.piece.index[:2]]
        only_there = slots[seen.wrong.flatten(2).any(2)].tolist() == [0]
        return only_there and name in self.case.store and self.holds_filler(seen)

    def holds_filler(self, seen: "Observation") -> bool:
        return bool((seen.output.double()[seen.wrong] == FILLERS[seen.piece.tensor]).all())

    def remedies(self, seen: "Observation | None") -> Iterator[Remedy]:
        case = self.case
        # These draw other slots, which may leave slot 0 out by luck.
        if seen and self.skips_slot_0(seen):
            return
        yield "cache", "when a slot is -1", {"padding": "none"}
        yield "cache", f"when the cache's layout is {case.cache_layout}", {"cache_layout": "dense"}
        yield "cache", f"when v is {case.v_dim} wide and k is {case.head_dim}", {"v_dim": 0}
        yield "cache", f"when pages hold {case.page} tokens, and not 16", {"page": 16}
        yield "cache", "on these slots, scattered from first to last", {"slot_order": "paged"}

    def explain(self, seen: "Observation") -> Explanation | None:
        from rope_bench._stages.store.probes import explain_store

        return explain_store(self, seen) if seen.piece.tensor in self.case.store and not seen.meets else None


STAGE = Store


def _filled(filler: torch.Tensor, width: int, piece: Piece) -> torch.Tensor:
    return filler.expand(*(part.stop - part.start for part in piece.index), width)
