"""A case's inputs and exact factors, in pieces, so that no size needs more than a piece in float64."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch

from rope_bench._cases import scaling
from rope_bench._cases.case import ROW_TABLES, Case, digest, element_count, is_sparse, table_dtype
from rope_bench._inputs.positions import make_positions
from rope_reference._angles import reduced_angles, turn_fractions
from rope_reference._pairs import Factors, pair_channels

SMALL_CASE = 2**18  # elements; below this, a GPU's launch overhead outweighs its speed
_PIECE_ELEMENTS = {"cpu": 2**18, "cuda": 2**23}
# Prime, so that no stride or wrapped offset lands on the same value again.
_POOL_SIZE = 1_048_573
_FIRST_TABLE_POSITION = 3  # row 0 of a table by sequence index is not the identity
_SCALES = {
    "tiny": {"float16": 2.0**-16, "bfloat16": 2.0**-110, "float32": 2.0**-110, "float64": 2.0**-1000},
    "huge": {"float16": 2.0**12, "bfloat16": 2.0**120, "float32": 2.0**120, "float64": 2.0**1000},
}


@dataclass(frozen=True)
class Piece:
    """A block of head vectors in q or k."""

    tensor: str
    batch: slice
    seq: slice
    heads: slice

    @property
    def index(self) -> tuple[slice, slice, slice]:
        return self.batch, self.seq, self.heads


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


@lru_cache(maxsize=4)
def _normal_pool(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.random.RandomState(0).standard_normal(_POOL_SIZE)).to(device)


class Problem:
    """The data of one case. It is worked out on `device`: the CPU, unless the case is large."""

    def __init__(self, case: Case, kernel_device: str) -> None:
        self.case = case
        self.kernel_device = torch.device(kernel_device)
        small = element_count(case) <= SMALL_CASE and not is_sparse(case)
        self.device = torch.device("cpu") if small else self.kernel_device
        self.dtype = torch_dtype(case.dtype)
        self.pairs = case.rotary_dim // 2
        self.heads = {"q": case.heads, "k": case.k_heads}
        self.inv_freq, self.magnitude = scaling.frequencies(case)
        self.positions = torch.from_numpy(make_positions(case)).to(self.device)
        self.pair_axis = torch.from_numpy(scaling.pair_axis(case)).to(self.device)
        # A backward case is the transposed rotation of a gradient, so its pairings change places.
        pairings = (case.pairing, case.output_pairing)[:: -1 if case.backward else 1]
        self.reads, self.writes = (pair_channels(p, case.rotary_start, self.pairs) for p in pairings)
        self._turns = [torch.from_numpy(part).to(self.device) for part in turn_fractions(self.inv_freq)]
        self.scale = _SCALES.get(case.data, {}).get(case.dtype, 1.0)
        self._seed = int(digest(case), 16)

    def shape(self, tensor: str) -> tuple[int, int, int, int]:
        return self.case.batch, self.case.seq, self.heads[tensor], self.case.head_dim

    def pieces(self, tensor: str) -> Iterator[Piece]:
        batch, seq, heads, head_dim = self.shape(tensor)
        if 0 in (batch, seq, heads):
            return
        room, steps = _PIECE_ELEMENTS[self.device.type] // head_dim, []
        for size in (heads, seq, batch):
            steps.append(max(1, min(size, room)))
            room //= size
        for b in range(0, batch, steps[2]):
            for s in range(0, seq, steps[1]):
                for h in range(0, heads, steps[0]):
                    ends = min(b + steps[2], batch), min(s + steps[1], seq), min(h + steps[0], heads)
                    yield Piece(tensor, slice(b, ends[0]), slice(s, ends[1]), slice(h, ends[2]))

    def whole(self, tensor: str) -> Piece:
        return Piece(tensor, *(slice(0, size) for size in self.shape(tensor)[:3]))

    def values(self, piece: Piece) -> torch.Tensor:
        """The input, in the case's dtype."""
        case = self.case
        b, s, h = (torch.arange(part.start, part.stop, device=self.device) for part in piece.index)
        if case.layout == "expanded":
            s = s * 0
        vector = (b[:, None, None] * case.seq + s[:, None]) * self.heads[piece.tensor] + h
        first = vector * case.head_dim + self._seed + (piece.tensor == "k") * (_POOL_SIZE // 2)
        index = (first[..., None] + torch.arange(case.head_dim, device=self.device)) % _POOL_SIZE
        x = _normal_pool(self.device)[index]
        if case.data == "asymmetric":
            x = x.abs() * 2.0 ** (index % 13 - 8)
        elif case.data in _SCALES:
            # m·(|u| + |v|) must stay finite.
            x = x.clamp(-4, 4) * (self.scale / max(1.0, self.magnitude))
        elif case.data == "nonfinite":
            for remainder, special in enumerate((torch.nan, torch.inf, -torch.inf, -0.0)):
                x[index % 47 == 11 * remainder] = special
        elif case.data == "cancelling" and case.layout != "expanded":
            factors, size = self.factors(piece), x[..., self.reads[0]] * 16
            x[..., self.reads[0]], x[..., self.reads[1]] = size * factors.sin, size * factors.cos
        return x.to(self.dtype)

    def pair_positions(self, piece: Piece) -> torch.Tensor:
        """[batch, seq, 1, pairs or 1]: the position that drives each pair."""
        tokens = self.positions[:, piece.batch, piece.seq, None].movedim(0, -1)
        return tokens if tokens.shape[-1] == 1 else tokens[..., self.pair_axis]

    def factors(self, piece: Piece) -> Factors:
        """float64 factors that broadcast against the piece's pairs. Tables count exactly as given."""
        factors = self._forward_factors(piece)
        if self.case.conjugate:
            factors = factors.conjugated()
        return factors.transposed() if self.case.backward else factors

    def at(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """cos and sin, rounded as the tables are, for positions that broadcast against the pairs."""
        angles = reduced_angles(torch, positions, *self._turns)
        cos, sin = angles.cos() * self.magnitude, angles.sin() * self.magnitude
        if self.case.source == "angles":
            return cos, sin
        dtype = torch_dtype(table_dtype(self.case))
        return cos.to(dtype).double(), sin.to(dtype).double()

    def table_positions(self, piece: Piece) -> torch.Tensor:
        """The position that the table entry of each pair was made from."""
        positions = self.pair_positions(piece)
        match self.case.source:
            case "table":
                return positions[:1] + _FIRST_TABLE_POSITION
            case "one-row":
                return torch.full_like(positions[:1, :1], _FIRST_TABLE_POSITION)
            case "head-table":
                heads = torch.arange(piece.heads.start, piece.heads.stop, device=self.device)
                return positions + 5 * heads[:, None]
        return positions

    def _forward_factors(self, piece: Piece) -> Factors:
        positions = self.table_positions(piece)
        first = self.at(positions)
        return Factors(*first, *(self.at(positions + 11) if self.case.source == "full-table" else first))

    def row_positions(self) -> torch.Tensor:
        """The position that each row of a [rows, pairs] table stands for."""
        by_id = self.case.source == "position-table"
        rows = scaling.context_length(self.case) if by_id else self.case.seq
        rows = max(rows, 1) + self.case.spare_rows
        return torch.arange(rows, device=self.device) + (0 if by_id else _FIRST_TABLE_POSITION)

    @cached_property
    def tables(self) -> tuple[torch.Tensor, torch.Tensor]:
        """cos and sin in the shape that `Job.cos` documents."""
        dtype, source = torch_dtype(table_dtype(self.case)), self.case.source
        if source in ROW_TABLES:
            step = max(1, _PIECE_ELEMENTS[self.device.type] // self.pairs)
            parts = [
                [t.to(dtype) for t in self.at(rows[:, None])] for rows in self.row_positions().split(step)
            ]
            return torch.cat([cos for cos, _ in parts]), torch.cat([sin for _, sin in parts])
        cos, sin, second_cos, second_sin = (t.to(dtype) for t in self._forward_factors(self.whole("q")))
        if source == "full-table":
            cos = widen(cos, second_cos, self.case.output_pairing)
            sin = widen(sin, second_sin, self.case.output_pairing)
        return (cos, sin) if source == "head-table" else (cos[:, :, 0], sin[:, :, 0])


def widen(first: torch.Tensor, second: torch.Tensor, pairing: str) -> torch.Tensor:
    """A full-width table: one column for each output channel."""
    return torch.stack([first, second], dim=-2 if pairing == "half" else -1).flatten(-2)
