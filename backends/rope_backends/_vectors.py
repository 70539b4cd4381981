"""What the hosts of the Triton and OpenCL kernels need to know about a call's layout."""

import math

from rope_backends._operands import Operands

VECTOR_BYTES = 16
_MOST_HEADS = 2**31 - 2**16  # the fast kernels count rows in 32 bits, up to a block past the last


def pair_count(o: Operands) -> int:
    factors = o.cos if o.frequencies is None else o.frequencies
    assert factors is not None
    return factors.shape[-1]


def copied_channels(o: Operands) -> int:
    return 0 if o.q_out is o.q else o.q.shape[3] - 2 * pair_count(o)


def table_strides(o: Operands) -> tuple[int, ...]:
    """By batch row, by token or position id, by head and by pair; 0 where the table broadcasts."""
    if o.cos is None:
        return 0, 0, 0, 0
    if o.cos.dim() == 2:
        return 0, o.cos.stride(0), 0, o.cos.stride(1)
    return tuple(stride if size > 1 else 0 for size, stride in zip(o.cos.shape, o.cos.stride(), strict=True))


def vector_width(o: Operands) -> int:
    """The most elements that a fast kernel can move in one access, or 0 if only a general kernel applies.

    A fast kernel needs a unit channel stride, and one set of factors for all of a token's heads.
    """
    moved = [x for x in (o.q, o.k, o.q_out, o.k_out) if x.numel()]
    tables = [table for table in (o.cos, o.sin) if table is not None]
    shared_factors = o.second_cos is None and table_strides(o)[2] == 0
    if any(x.stride(-1) != 1 for x in moved + tables) or not shared_factors:
        return 0
    if o.q.shape[0] * o.q.shape[1] * (o.q.shape[2] + o.k.shape[2]) >= _MOST_HEADS:
        return 0
    counts = [pair_count(o), o.rotary_start, copied_channels(o), *table_strides(o)[:2]]
    counts += [stride for x in moved for stride in x.stride()[:3]]
    counts += [x.data_ptr() // x.element_size() for x in moved + tables if x.data_ptr() % VECTOR_BYTES]
    return math.gcd(VECTOR_BYTES // o.q.element_size(), *counts)


def lane_count(o: Operands, width: int) -> int:
    """The threads that share a head. Each takes two vectors, to rotate or else to copy."""
    return -(-(2 * pair_count(o) + copied_channels(o)) // (2 * width))


def has_heads_first(o: Operands) -> bool:
    """Whether memory goes through a head's tokens before it comes to the next head."""
    return o.q.shape[1] > 1 and o.q.shape[2] > 1 and o.q.stride(1) < o.q.stride(2)


def has_wide_gaps(o: Operands) -> bool:
    """Whether half of each head or more is left untouched. Memory then does better with less in flight."""
    return o.q_out is o.q and 4 * pair_count(o) <= o.q.shape[3]
