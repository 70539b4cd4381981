"""A case's positions, and the exact factors and the tables that come from them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import torch

from rope_bench._cases import scaling
from rope_bench._cases.case import ROW_TABLES, STRIDED_POSITIONS, Case, table_dtype
from rope_bench._cases.positions import make_positions
from rope_bench._devices.device import Device
from rope_bench._operands.layouts import Placement, dense_strides
from rope_bench._operands.operand import Operand, Piece, constant
from rope_bench._stages.stage import Draw
from rope_reference._angles import reduced_angles, turn_fractions
from rope_reference._pairs import Factors

_FIRST_TABLE_POSITION = 3  # row 0 of a table by sequence index is not the identity
_BLOCK_ROWS = 256
_SECOND_HALF, _REWRITTEN = 11, 17  # added to the positions of a full table's second half, and of a new draw


class FactorSource:
    def __init__(self, case: Case, device: Device, draw: Draw) -> None:
        self.draw, self.makes_sines = draw, "angles" in (case.source, case.table_of)
        self._latest: tuple[object, Factors] | None = None
        self.moved: dict[str, torch.Tensor] = {}  # the positions of a tensor that does not turn by the usual
        self.case, self.device, self._room = case, device.tensors, device.piece_elements
        self.pairs, self.table_dtype = case.rotary_dim // 2, getattr(torch, table_dtype(case))
        self.inv_freq, self.magnitude = scaling.frequencies(case)
        self._tables: list[torch.Tensor] = []  # filled when first asked for; other draws may share the list

    @cached_property
    def positions(self) -> torch.Tensor:
        return torch.from_numpy(make_positions(self.case, self.draw.positions, self.draw.steps_back)).to(
            self.device
        )

    def moved_to(self, positions: torch.Tensor) -> Self:
        """The same rotation, with every tensor at these positions: [axes, batch, seq]."""
        other = copy.copy(self)
        other.positions, other.moved, other._latest = positions, {}, None
        return other

    @cached_property
    def pair_axis(self) -> torch.Tensor:
        return torch.from_numpy(scaling.pair_axis(self.case)).to(self.device)

    @cached_property
    def _turns(self) -> list[torch.Tensor]:
        return [torch.from_numpy(part).to(self.device) for part in turn_fractions(self.inv_freq)]

    @cached_property
    def constants(self) -> list[Operand]:
        return [self._as_passed(operand) for operand in self._dense_constants()]

    def _as_passed(self, operand: Operand) -> Operand:
        *outer, width = shape = operand.placement.shape
        if self.case.arguments == "table-halves" and operand.name in ("cos", "sin"):
            half = Placement(shape, dense_strides((*outer, 2 * width)), width if operand.name == "sin" else 0)
            return replace(operand, placement=half, buffer="cache")
        if self.case.arguments in STRIDED_POSITIONS and operand.name == "positions":
            # Zeros around it, so that a kernel that reads them stays inside its table.
            return replace(operand, placement=_strided(self.case.arguments, *shape), among_zeros=True)
        return operand

    def _dense_constants(self) -> Iterator[Operand]:
        case, pairs, tokens = self.case, self.pairs, (self.case.batch, self.case.seq)
        by_token = {"head-table": (*tokens, case.heads, pairs), "full-table": (*tokens, 2 * pairs)}
        shape = (
            (scaling.table_rows(case), pairs)
            if case.source in ROW_TABLES
            else by_token.get(case.source, (*tokens, pairs))
        )
        angles, axes = case.source == "angles", scaling.axis_count(case)
        given = () if angles else ("freqs",) if case.table_of == "angles" else ("cos", "sin")
        for name in dict.fromkeys(("cos", "sin", *given)):
            dtype, used = torch.float32 if name == "freqs" else self.table_dtype, self._used_entries
            yield constant(
                name, dtype, shape, partial(self.table, name), used if name in given else None, "tables"
            )
        # Positions that only count the tokens need not be read at all.
        read = (angles or case.source == "position-table") and case.positions != "sequence"
        count = (lambda: axes * case.batch * case.seq) if read else None
        ids = getattr(torch, case.position_dtype)
        yield constant("positions", ids, (axes, *tokens), lambda: self.positions.to(ids), count, "positions")
        yield constant("pair_axis", torch.int64, (pairs,), lambda: self.pair_axis)
        count = (lambda: pairs) if angles else None
        yield constant("inv_freq", torch.float64, (pairs,), lambda: torch.tensor(self.inv_freq), count)

    def _used_entries(self) -> int:
        case, tokens = self.case, self.case.batch * self.case.seq
        if case.source == "position-table":
            rows_by_axis = [len(axis.unique()) for axis in self.positions]
            return sum(rows_by_axis[axis] for axis in self.pair_axis.tolist())
        rows = {"table": case.seq, "one-row": 1, "head-table": tokens * case.heads, "full-table": 2 * tokens}
        return rows.get(case.source, tokens) * self.pairs

    def pair_positions(self, piece: Piece) -> torch.Tensor:
        """[batch, seq, 1, pairs or 1]: the position that drives each pair."""
        positions = self.moved.get(piece.tensor, self.positions)
        tokens = positions[:, *piece.index[:2], None].movedim(0, -1)
        return tokens if tokens.shape[-1] == 1 else tokens[..., self.pair_axis]

    def factors(self, piece: Piece) -> Factors:
        """float64 factors that broadcast against the piece's pairs. Tables count exactly as given."""
        factors = self._forward_factors(piece)
        if self.case.conjugate:
            factors = factors.conjugated()
        return factors.transposed() if self.case.backward else factors

    def _given_angles(self, positions: torch.Tensor) -> torch.Tensor:
        frequencies = torch.tensor(self.inv_freq, device=self.device)
        return ((positions + _REWRITTEN * self.draw.tables) * frequencies).float()

    def _exact_at(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """cos and sin, for positions that broadcast against the pairs."""
        if self.case.table_of == "angles":
            angles = self._given_angles(positions).double()
        else:
            angles = reduced_angles(torch, positions + _REWRITTEN * self.draw.tables, *self._turns)
        cos, sin = angles.cos(), angles.sin_()
        return (cos, sin) if self.magnitude == 1 else (cos.mul_(self.magnitude), sin.mul_(self.magnitude))

    def _at(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Those, rounded as the tables are."""
        cos, sin = self._exact_at(positions)
        if self.makes_sines:
            return cos, sin
        return cos.copy_(cos.to(self.table_dtype)), sin.copy_(sin.to(self.table_dtype))

    def table_positions(self, piece: Piece) -> torch.Tensor:
        """The position that the table entry of each pair was made from."""
        positions = self.pair_positions(piece)
        match self.case.source:
            case "table":
                return positions[:1] + _FIRST_TABLE_POSITION
            case "one-row":
                return torch.full_like(positions[:1, :1], _FIRST_TABLE_POSITION)
            case "head-table":
                heads = torch.arange(piece.index[2].start, piece.index[2].stop, device=self.device)
                return positions + 5 * heads[:, None]
        return positions

    def _forward_factors(self, piece: Piece) -> Factors:
        # q, k and the tables mostly ask for the same tokens in turn.
        index: tuple[object, ...] = piece.index[: 3 if self.case.source == "head-table" else 2]
        index += (piece.tensor,) if piece.tensor in self.moved else ()
        if self._latest is None or self._latest[0] != index:
            positions = self.table_positions(piece)
            first = self._looked_up(positions) if self._is_long else self._at(positions)
            second = self._at(positions + _SECOND_HALF) if self.case.source == "full-table" else first
            self._latest = index, Factors(*first, *second)
        return self._latest[1]

    @property
    def first_row(self) -> int:
        """The position that row 0 of a [rows, pairs] table stands for."""
        return 0 if self.case.source == "position-table" else _FIRST_TABLE_POSITION

    def table(self, name: str) -> torch.Tensor:
        return self._angle_table if name == "freqs" else self.tables[name == "sin"]

    @property
    def tables(self) -> list[torch.Tensor]:
        """cos and sin, in the shape that the source has."""
        if not self._tables:
            self._tables += self._long_tables() if self._is_long else self._tabulated(self._rounded_at)
        return self._tables

    def _rounded_at(self, positions: torch.Tensor) -> list[torch.Tensor]:
        return [table.to(self.table_dtype) for table in self._exact_at(positions)]

    @cached_property
    def _is_long(self) -> bool:
        by_position = self.case.source == "position-table" and not self.makes_sines
        return by_position and scaling.table_rows(self.case) > 4 * _BLOCK_ROWS

    def _long_tables(self) -> list[torch.Tensor]:
        """By the sum of two angles, as a sine for each entry would take longer than the rest of a case."""
        rows = scaling.table_rows(self.case)
        starts = torch.arange(0, rows, _BLOCK_ROWS, device=self.device) + _REWRITTEN * self.draw.tables
        steps = torch.arange(_BLOCK_ROWS, device=self.device)
        coarse, fine = (
            torch.exp(1j * reduced_angles(torch, at[:, None], *self._turns)) for at in (starts, steps)
        )
        tables = torch.empty(
            2, len(starts), _BLOCK_ROWS, self.pairs, dtype=self.table_dtype, device=self.device
        )
        count = max(1, self._room // fine.numel())
        for first, part in zip(coarse.split(count), tables.split(count, 1), strict=True):
            part.copy_(torch.view_as_real(self.magnitude * first[:, None] * fine).movedim(-1, 0))
        return list(tables.flatten(1, 2)[:, :rows])

    def _looked_up(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Those tables may differ from `_at` in their last bit."""
        (cos, sin), pairs = self.tables, torch.arange(self.pairs, device=self.device)
        return cos[positions, pairs].double(), sin[positions, pairs].double()

    @cached_property
    def _angle_table(self) -> torch.Tensor:
        return self._tabulated(lambda positions: [self._given_angles(positions)])[0]

    def _tabulated(self, make: Callable[[torch.Tensor], list[torch.Tensor]]) -> list[torch.Tensor]:
        case = self.case
        if case.source in ROW_TABLES:
            rows = torch.arange(scaling.table_rows(case), device=self.device)[:, None] + self.first_row
            parts = map(make, rows.split(max(1, self._room // self.pairs)))
            return [torch.cat(column) for column in zip(*parts, strict=True)]
        positions = self.table_positions(
            Piece("", (slice(case.batch), slice(case.seq), slice(0, case.heads)))
        )
        tables = make(positions)
        if case.source == "full-table":
            halves = zip(tables, make(positions + _SECOND_HALF), strict=True)
            tables = [widen(first, second, case.output_pairing) for first, second in halves]
        return tables if case.source == "head-table" else [table[:, :, 0] for table in tables]


def widen(first: torch.Tensor, second: torch.Tensor, pairing: str) -> torch.Tensor:
    """A full-width table: one column for each output channel."""
    return torch.stack([first, second], dim=-2 if pairing == "half" else -1).flatten(-2)


def _strided(kind: str, axes: int, batch: int, seq: int) -> Placement:
    """Where positions lie that are not contiguous."""
    shape = axes, batch, seq
    if kind == "sliced-positions":
        return Placement(shape, dense_strides((axes, batch, seq + 5)), 1)
    if kind == "expanded-positions":
        return Placement(shape, (max(seq, 1), 0, 1))
    # With a spare column, even one row's tokens lie apart.
    return Placement(shape, (1, axes, axes * batch + 1))
