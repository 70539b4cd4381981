"""Two recorded tensors as the judge's evidence, piece by piece."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rope_bench._cases.models import layer_case
from rope_bench._devices.choosing import device_named
from rope_bench._errors import UsageError
from rope_bench._operands.operand import Piece
from rope_bench._recordings.files import Opener
from rope_bench._stages.operation import Operation
from rope_bench._stages.rotation.probes.spans import spans_of
from rope_bench._stages.stage import Bounded, Contract, Evidence, dtype_name
from rope_reference._bound import FORMATS
from rope_reference._layer import Layer

_NARROWEST_FIRST = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_EXCERPT_TOKENS, _EXCERPT_ELEMENTS = 192, 2**19
_TOKEN_ELEMENTS = 2**14  # at most, in an excerpt; under a wrong order, there are as many heads as tokens
_READS_PER_MAPPING = 32


class Reader:
    """Reads parts of a tensor. It drops the file's mapping now and then, so that memory stays bounded."""

    def __init__(self, opener: Opener) -> None:
        self._open, self._tensor, self._reads = opener, opener(), 0
        self.shape, self.dtype = self._tensor.shape, self._tensor.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Reader":
        return cls(lambda: tensor)

    def __getitem__(self, index: Any) -> Tensor:
        self._reads += 1
        if self._reads % _READS_PER_MAPPING == 0:
            self._tensor = self._open()
        return self._tensor[index].cpu() + 0.0  # −0 becomes 0, as a copy through arithmetic may make it


@dataclass(frozen=True, eq=False)
class Dump:
    before: Reader  # [batch, seq, heads, head_dim]
    after: Reader
    positions: Tensor  # [axes, batch, seq]
    length: int  # by which a dynamic scaling goes
    label: str = "the tensor"
    before_error: float = 0.0  # how far `before` may be from what was really rotated
    angle_error: float = 0.0  # how far a RoPE that was fitted to it may be from the real one
    is_decoding: bool = False
    numbers: tuple[Tensor, ...] = ()  # of an excerpt: its batch rows, tokens and heads in the whole
    known_dtype: torch.dtype | None = None

    def pair(self, index: Any) -> tuple[Tensor, Tensor]:
        """A head that comes with NaN or infinity, as padding may, says nothing and reads as zeros."""
        before, after = self.before[index], self.after[index]
        if not before.sum(dtype=torch.float32).isfinite():
            void = ~before.isfinite().all(-1, keepdim=True)
            before, after = before.masked_fill(void, 0), after.masked_fill(void, 0)
        return before, after

    @cached_property
    def values(self) -> tuple[Tensor, Tensor]:
        """All of an excerpt, in float64."""
        before, after = self.pair(...)
        return before.double(), after.double()

    @cached_property
    def _spread(self) -> "Dump":
        return self._excerpt(())

    @cached_property
    def sample(self) -> "Dump":
        return replace(self._spread, known_dtype=self.dtype)

    def around(self, places: Sequence[tuple[int, int]], head: int) -> "Dump":
        """An excerpt that also has this head, these tokens, as (batch row, token), and their neighbours."""
        return replace(self._excerpt(places, head), known_dtype=self.dtype)

    def _excerpt(self, places: Sequence[tuple[int, int]], head: int = 0) -> "Dump":
        batch, seq, count, width = self.before.shape
        heads = _spread(count, max(2, _TOKEN_ELEMENTS // width), [head])
        room = int(np.clip(_EXCERPT_ELEMENTS // (len(heads) * width), 24, _EXCERPT_TOKENS))
        farthest = divmod(int(self.positions.abs().amax(0).argmax()), seq)
        places = [*places, farthest]
        rows = _spread(batch, max(2, room // seq), [row for row, _ in places])
        near = [token + step for _, token in places for step in (-1, 0, 1)]
        tokens = _spread(seq, max(8, room // len(rows)), near)
        before, after = (
            Reader.of(torch.stack([whole[rows[:, None], token, heads] for token in tokens.tolist()], dim=1))
            for whole in (self.before, self.after)
        )
        positions = self.positions[:, rows][:, :, tokens]
        return replace(self, before=before, after=after, positions=positions, numbers=(rows, tokens, heads))

    @cached_property
    def dtype(self) -> torch.dtype:
        """What it was computed in, which the values show. People widen a tensor to save it."""
        if self.known_dtype:
            return self.known_dtype
        before, after = self._spread.values
        of_before, of_after = (
            next(dtype for dtype in _NARROWEST_FIRST if _holds(dtype, values) or dtype == own.dtype)
            for values, own in ((before, self.before), (after, self.after))
        )
        if of_before.itemsize >= of_after.itemsize:
            return of_after
        # A wide result of a narrow input may come from narrow tables, which change the pairs' lengths.
        return of_after if spans_of(before, after, dtype_name(of_after)) else of_before

    def swapped(self) -> "Dump":
        return replace(self, before=self.after, after=self.before)

    def operation(self, layer: Layer) -> Operation:
        batch, seq, heads, _ = self.before.shape
        case = layer_case(
            layer,
            dtype=dtype_name(self.dtype),
            batch=batch,
            seq=seq,
            heads=heads,
            k_heads=0,
            positions="scattered",
            max_position=max(self.length - 1, 1),
        )
        operation = Operation(case, device_named("cpu")).at(self._section_positions(layer))
        start = partial(self._start, operation.rotation.reads)
        operation.results["q"] = replace(operation.results["q"], start=start, label=self.label)
        if self.numbers:
            operation.room = self.before.shape.numel()  # the probes see one piece
        return operation

    def _section_positions(self, layer: Layer) -> Tensor:
        """Text has the same position on every axis."""
        order = list(layer.axis_order or range(len(layer.sections) or 1))
        if len(self.positions) == 1 or (self.positions == self.positions[0]).all():
            return self.positions[:1].expand(len(order), -1, -1)
        if len(self.positions) != max(order) + 1 and not (
            layer.axis_order and len(self.positions) > max(order)
        ):
            raise UsageError(
                f"the positions have {len(self.positions)} axes, but the RoPE has {max(order) + 1}"
            )
        return self.positions[order]

    def _start(self, reads: tuple[slice, slice], piece: Piece, evidence: Evidence) -> Bounded:
        given, form = evidence.inputs(piece), FORMATS[dtype_name(self.dtype)]
        value, floor = given.double(), self.before_error
        if (self.dtype, self.after.dtype) == (torch.bfloat16, torch.float16):
            floor += 2 * FORMATS["float16"].underflow
        was_cast = not _holds(self.dtype, given)  # after it was saved
        if not (floor or was_cast or self.angle_error):
            return Bounded(value)
        error = torch.full_like(value, floor)
        if was_cast:
            error += value.abs() * form.roundoff + form.underflow
        if self.angle_error:
            moved = self.angle_error * torch.hypot(*(value[..., channels] for channels in reads))
            for channels in reads:
                error[..., channels] += moved
        return Bounded(value, error)

    def evidence(self, contract: Contract) -> Evidence:
        latest: dict[Any, tuple[Tensor, Tensor]] = {}

        def read(piece: Piece) -> tuple[Tensor, Tensor]:
            if (key := repr(piece.index)) not in latest:
                latest.clear()
                before, after = self.pair(piece.index)
                latest[key] = before, after.to(self.dtype) if _holds(self.dtype, after) else after
            return latest[key]

        return Evidence(contract, lambda piece: read(piece)[0], lambda piece: read(piece)[1])


def _holds(dtype: torch.dtype, values: Tensor) -> bool:
    return values.dtype == dtype or bool(
        ((values.to(dtype).to(values.dtype) == values) | values.isnan()).all()
    )


def _spread(size: int, count: int, wanted: Sequence[int]) -> Tensor:
    """About `count` places: the first few, then in even ratios and in even steps."""
    if size <= count:
        return torch.arange(size)
    steps = np.linspace(0, size - 1, max(count // 2, 2))
    places = np.concatenate([np.arange(count // 8), np.geomspace(1, size - 1, count // 3), steps, wanted])
    return torch.from_numpy(np.unique(places.round().clip(0, size - 1)).astype(np.int64))
