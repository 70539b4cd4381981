"""The caches, their lengths and the block table. New rows are results; all else must be as it was."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from msgspec import structs

from rope_bench._cases.case import Case
from rope_bench._devices.device import Device
from rope_bench._operands.layouts import Placement
from rope_bench._operands.memory import bits
from rope_bench._operands.operand import Operand, Piece, Role, constant
from rope_bench._results.records import Symptom
from rope_bench._stages.append import history
from rope_bench._stages.append.spec import cache_pages, capacity
from rope_bench._stages.rotation.oracle import Rotation
from rope_bench._stages.stage import Bounded, Contract, Draw, Evidence, Result, Stage
from rope_bench._stages.store.oracle import held_in_place, place_caches

_COMPARED_AT_ONCE = 2**26


def _sliced(operand: Operand) -> Operand:
    """A column or the first columns of a wider table. Zeros keep a kernel that strays inside the cache."""
    shape = operand.placement.shape
    strides = (3,) if len(shape) == 1 else (shape[1] + 5, 1)
    return replace(operand, placement=Placement(shape, strides), among_zeros=True)


class Append(Stage):
    name = "append"
    follows = ("positions",)

    def __init__(self, case: Case, device: Device, draw: Draw) -> None:
        super().__init__(case, device, draw)
        self.appends, self.oracle = case.append == "kv", device
        self.starts: list[int] = history.starts(case, draw).tolist()
        # How many tokens each row holds before the call.
        self.lengths = [start + (0 if self.appends else case.seq) for start in self.starts]

    @cached_property
    def positions(self) -> torch.Tensor:
        """[batch, seq]"""
        return (torch.tensor(self.starts)[:, None] + torch.arange(self.case.seq)).to(self.device)

    def join(self, earlier: Sequence[Stage]) -> None:
        rotation = next(stage for stage in earlier if isinstance(stage, Rotation))
        rotation.positions = self.positions[None]
        if self.case.unmasked_queries == "one-row" and not self.case.causal:
            rotation.moved["q"] = self.positions[None, :, :1].expand_as(rotation.positions)

    @cached_property
    def block_table(self) -> torch.Tensor:
        """Without paging, each row's one page."""
        case, (pages, page) = self.case, cache_pages(self.case)
        order = np.arange(pages)
        if case.paged:
            order = np.random.RandomState([pages, self.draw.positions]).permutation(pages)
        used = order[: case.batch * capacity(case) // page].reshape(case.batch, -1)
        return torch.from_numpy(used).to(self.device)

    def located(self, rows: torch.Tensor | int, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """These places of those batch rows, as an index into a cache."""
        page = cache_pages(self.case)[1]
        return self.block_table[rows, places // page], places % page

    @cached_property
    def _new_rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.located(torch.arange(self.case.batch, device=self.device)[:, None], self.positions)

    def new_rows(self, cache: torch.Tensor) -> torch.Tensor:
        return cache[tuple(index.to(cache.device) for index in self._new_rows)]

    @cached_property
    def before(self) -> dict[str, torch.Tensor]:
        """The whole caches of k and of v, before the call."""
        case, dtype, caches = self.case, getattr(torch, self.case.dtype), {}
        for name, (_, view) in place_caches(case, cache_pages(case), "kv").items():
            cache = torch.full(view.shape, history.FILLERS[name], dtype=dtype, device=self.device)
            step = max(1, self.oracle.piece_elements // (case.k_heads * view.shape[-1]))
            for row, length in enumerate(self.lengths):
                for first in range(0, length, step):
                    places = torch.arange(first, min(first + step, length), device=self.device)
                    tokens = history.tokens(case, name, row, length, places)
                    if (name, case.cache_holds, case.history) == ("k", "unrotated", "pairs"):
                        tokens = self._turned_back(tokens, places)
                    cache[self.located(row, places)] = tokens.to(dtype)
            caches[name] = cache
        return caches

    def _turned_back(self, keys: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        back = Rotation(structs.replace(self.case, backward=True), self.oracle, Draw())
        return turned(back, Bounded(keys.double()), places, Contract()).value

    def operands(self, earlier: Mapping[str, Operand]) -> Iterator[Operand]:
        yield from self._own_operands
        # k's result counts in the cache alone.
        yield replace(earlier["k"], needed=partial(int, earlier["k"].size) if self.appends else None)
        if "k_out" in earlier:
            yield replace(earlier["k_out"], needed=None)

    @cached_property
    def _own_operands(self) -> list[Operand]:
        case, lengths = self.case, partial(torch.tensor, self.lengths, dtype=torch.int32, device=self.device)
        operands = [
            constant("cache_seqlens", torch.int32, (case.batch,), lengths, lambda: case.batch, "positions")
        ]
        if case.paged:
            shape, table = (case.batch, capacity(case) // case.page), lambda: self.block_table.int()
            operands.append(constant("block_table", torch.int32, shape, table, None, "positions"))
        if case.arguments == "sliced-positions":
            operands = list(map(_sliced, operands))
        role, dtype = Role.BOTH if self.appends else Role.READ, getattr(torch, case.dtype)
        for name, (buffer, view) in place_caches(case, cache_pages(case), "kv").items():
            written = partial(
                int, case.batch * case.seq * case.k_heads * view.shape[-1] if self.appends else 0
            )
            cache = Operand(f"{name}_cache", role, dtype, view, partial(self._held, name), written, buffer)
            operands.append(replace(cache, follows="positions"))
        return operands

    def _held(self, name: str, piece: Piece) -> torch.Tensor:
        return self.before[name][piece.index]

    def results(self, earlier: Mapping[str, Result]) -> Iterator[Result]:
        k = earlier["k"]
        if not self.appends:
            yield replace(k, shape=(0, *k.shape[1:]), returned=False, gathered=lambda holder: holder[:0])
            return
        if self.case.cache_holds == "unrotated":
            k = replace(k, path=tuple(stage for stage in k.path if not isinstance(stage, Rotation)))
        for result in (k, earlier["v"]):
            yield replace(result, holder=f"{result.name}_cache", returned=False, gathered=self.new_rows)

    def side_effects(
        self, tensors: Mapping[str, torch.Tensor], results: Mapping[str, Result], evidence: Evidence
    ) -> dict[Symptom, str]:
        found = {}
        for name in "qk" if self.case.inplace else ():
            if results[name].holder == name:
                continue  # it is judged as a result
            if held := self._in_its_input(name, tensors, results, evidence):
                found[Symptom.LIVE_KEYS] = f"leaves in the tensor {name} {held}"
        for name in "kv" if self.appends else ():
            if stray := self._stray_write(name, tensors[f"{name}_cache"]):
                return found | {Symptom.STRAY: stray}
        return found

    def _in_its_input(
        self,
        name: str,
        tensors: Mapping[str, torch.Tensor],
        results: Mapping[str, Result],
        evidence: Evidence,
    ) -> str:
        """In place, an input whose result lies elsewhere is rotated too, or stays as it was."""
        path = tuple(stage for stage in results[name].path if not stage.mixes)
        result = replace(results[name], path=path, shape=tuple(tensors[name].shape))
        return held_in_place(tensors[name], result, evidence, may_stay=True)

    def _stray_write(self, name: str, cache: torch.Tensor) -> str:
        step = max(1, _COMPARED_AT_ONCE // cache[0].numel())
        parts = zip(bits(cache).split(step), bits(self.before[name]).split(step), strict=True)
        changed = torch.cat([(now.to(self.device) != then).flatten(2).any(2) for now, then in parts])
        changed[self._new_rows] = False
        if not changed.any():
            return ""
        page, within = changed.nonzero()[0].tolist()
        if not len(owners := (self.block_table == page).nonzero()):
            return f"changes page {page} of {name}_cache, which is not in block_table"
        row, number = owners[0].tolist()
        place, length = number * changed.shape[1] + within, self.lengths[row]
        what = "holds history" if place < length else "lies past the new tokens"
        return f"changes place {place} of batch row {row} in {name}_cache, which {what}: L is {length}"


STAGE = Append


def turned(rotation: Rotation, keys: Bounded, positions: torch.Tensor, contract: Contract) -> Bounded:
    """One row's [..., places, heads, head_dim], rotated as at these positions."""
    piece = Piece("k", (slice(0, 1), slice(0, len(positions)), slice(0, keys.value.shape[-2])))
    batched = Bounded(*(None if x is None else x.unsqueeze(-4) for x in keys))  # type: ignore[arg-type]
    evidence = Evidence(contract, _no_tensor, _no_tensor)
    value, error = rotation.moved_to(positions[None, None]).step(piece, batched, evidence)
    assert error is not None
    return Bounded(value.squeeze(-4), error.squeeze(-4))


def _no_tensor(piece: Piece) -> torch.Tensor:
    raise AssertionError("a rotation reads only what it is given")
