"""Where q and k lie in memory, for every layout."""

import math
from typing import NamedTuple

from rope_bench._cases.case import MIXED_LAYOUTS, Case

_SPARSE_AXES = {"sparse-batch": 0, "sparse-seq": 1, "sparse-heads": 2}


class Placement(NamedTuple):
    """A view, in elements from the start of its buffer."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_solid(self) -> bool:
        """Whether it holds every element from its offset to its end, in any order of its axes."""
        covered = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and stride != covered:
                return False
            covered *= size
        return covered > 0


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def dense(shape: tuple[int, ...]) -> Placement:
    return Placement(shape, dense_strides(shape))


def place(case: Case, layout: str) -> dict[str, tuple[str, Placement]]:
    """For q and k: the name of its buffer, and its place there."""
    if layout in MIXED_LAYOUTS:
        return {name: place(case, own)[name] for name, own in zip("qk", MIXED_LAYOUTS[layout], strict=True)}
    batch, seq, dim = case.batch, case.seq, case.head_dim
    shapes = {"q": (batch, seq, case.heads, dim), "k": (batch, seq, case.k_heads, dim)}
    if layout == "packed-qkv":
        strides = dense_strides((batch, seq, case.heads + case.k_heads + max(case.k_heads, 1), dim))
        offsets = {"q": 0, "k": case.heads * dim}
        return {name: ("qkv", Placement(shape, strides, offsets[name])) for name, shape in shapes.items()}
    return {name: (name, laid_out(shape, layout)) for name, shape in shapes.items()}


def laid_out(shape: tuple[int, int, int, int], layout: str) -> Placement:
    batch, seq, heads, dim = shape
    if layout == "heads-first":
        by_batch, by_head, by_seq, _ = dense_strides((batch, heads, seq, dim))
        return Placement(shape, (by_batch, by_seq, by_head, 1))
    if layout == "seq-first":
        by_seq, by_batch, by_head, _ = dense_strides((seq, batch, heads, dim))
        return Placement(shape, (by_batch, by_seq, by_head, 1))
    if layout == "seq-slice":
        strides = dense_strides((batch, seq + 3, heads, dim))
        return Placement(shape, strides, offset=2 * strides[1])
    if layout == "padded":
        return Placement(shape, dense_strides((batch, seq + 1, heads + 1, dim + 8)))
    if layout == "strided":
        return Placement(shape, tuple(2 * stride for stride in dense_strides(shape)))
    if layout == "expanded":
        by_batch, by_head, _ = dense_strides((batch, heads, dim))
        return Placement(shape, (by_batch, 0, by_head, 1))
    if layout in _SPARSE_AXES:
        return Placement(shape, _sparse_strides(shape, _SPARSE_AXES[layout]))
    return Placement(shape, dense_strides(shape), offset=1 if layout == "misaligned" else 0)


def _sparse_strides(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """One stride fits in 32 bits, but twice that overflows an int32, and four times a uint32."""
    strides = list(dense_strides((*shape[:axis], 1, *shape[axis + 1 :])))
    strides[axis] = 2**30 + 2**24
    return tuple(strides)
