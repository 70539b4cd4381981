"""One tensor of an operation, described before any memory holds it."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Flag
from typing import Literal, NamedTuple, TypeAlias

import torch

from rope_bench._operands.layouts import Placement, dense

# The part of a draw on which the values of an operand depend. With none, they never change.
Follows: TypeAlias = Literal["data", "positions", "tables", "slots", "weights", "forward", ""]


class Role(Flag):
    READ = 1
    WRITTEN = 2
    BOTH = 3


class Piece(NamedTuple):
    """A block of an operand's rows. In q and k, `index` is along batch, seq and heads."""

    tensor: str
    index: tuple[slice, ...]  # type: ignore[assignment]


@dataclass(frozen=True)
class Operand:
    name: str
    role: Role
    dtype: torch.dtype
    placement: Placement
    values: Callable[[Piece], torch.Tensor] | None = None  # None: it starts as poison
    # How many elements must be read or written. None: a kernel may ask for it, but need not touch it.
    needed: Callable[[], int] | None = None
    buffer: str = ""  # operands that name the same one lie in it together
    label: str = ""  # what a message calls it, if not by its name
    among_zeros: bool = False  # surround it with zeros, not with canaries
    follows: Follows = "data"
    shared: bool = False  # all layers of a model would read the same tensor
    beside: str = ""  # it has a row for each row of that result, and so goes where that goes
    like_q: bool = False  # its axes are q's, so a function gets it in the order that it declares

    def pieces(self, room: int) -> Iterator[Piece]:
        return pieces_of(self.name, self.placement.shape, room)

    @property
    def size(self) -> int:
        return math.prod(self.placement.shape)


def pieces_of(name: str, shape: tuple[int, ...], room: int) -> Iterator[Piece]:
    """Runs of whole rows in order, of `room` elements at most unless a row is longer."""
    *outer, width = shape or (1,)
    if 0 in outer:
        return iter(())
    if 0 < math.prod(shape) <= room:
        return iter([Piece(name, tuple(slice(0, size) for size in outer))])
    room, cuts = room // max(width, 1), list[list[slice]]()
    for size in reversed(outer):
        step = max(1, min(size, room))
        cuts.insert(0, [slice(start, min(start + step, size)) for start in range(0, size, step)])
        room //= size
    return (Piece(name, index) for index in itertools.product(*cuts))


def constant(
    name: str,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    whole: Callable[[], torch.Tensor],
    needed: Callable[[], int] | None = None,
    follows: Follows = "",
) -> Operand:
    """A contiguous operand that is only read, and small enough to be kept whole."""

    def values(piece: Piece) -> torch.Tensor:
        return whole()[piece.index]

    shared = follows != "weights"
    return Operand(name, Role.READ, dtype, dense(shape), values, needed, follows=follows, shared=shared)
