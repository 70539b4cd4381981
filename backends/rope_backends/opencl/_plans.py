"""Chooses a kernel and its work shape for one call."""

import math
from typing import NamedTuple

import torch

from rope_backends._operands import Operands
from rope_backends._vectors import (
    VECTOR_BYTES,
    copied_channels,
    has_heads_first,
    has_wide_gaps,
    lane_count,
    pair_count,
    vector_width,
)

_GENERAL_GROUP, _MOST_LANES = 32, 256
_CPU_WIDTH = 16  # floats in the widest register; a narrower CPU takes them in pieces
_FACTOR_BYTES = 2**15  # what a CPU's work-item keeps in its nearest cache


class Limits(NamedTuple):
    is_cpu: bool
    group_items: int
    local_bytes: int


class Plan(NamedTuple):
    kernel: str
    sources: tuple[str, ...]  # those that follow rope.cl
    macros: dict[str, int]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    local_bytes: int
    counts: tuple[int, ...] = ()  # the kernel's last arguments


def span_bytes(rotary_dim: int, is_double: bool) -> int:
    """The local memory of the general kernel."""
    return rotary_dim * (8 if is_double else 4)


def plan(o: Operands, limits: Limits) -> Plan:
    heads = o.q.shape[0] * o.q.shape[1] * (o.q.shape[2] + o.k.shape[2])
    is_double, width = o.q.dtype == torch.float64, vector_width(o)
    if width and not is_double and (fast := _cpu(o, limits) if limits.is_cpu else _gpu(o, width, limits)):
        return fast
    items = min(_GENERAL_GROUP, limits.group_items)
    return Plan("rope_general", (), {}, (heads * items,), (items,), span_bytes(2 * pair_count(o), is_double))


def chain_plan(o: Operands, groups: int, limits: Limits) -> Plan:
    """For one tensor of a chain, with a work-group for each of its `groups`."""
    items = 1 if limits.is_cpu else min(_GENERAL_GROUP, limits.group_items)
    shared = span_bytes(max(items, 2 * pair_count(o)), o.q.dtype == torch.float64)
    return Plan("rope_chain", ("chain.cl",), {}, (groups * items,), (items,), shared)


def _lane_macros(o: Operands, width: int) -> dict[str, int]:
    return {
        "WIDTH": width,
        "COPIES": copied_channels(o) > 0,
        "READ_ADJACENT": o.read_adjacent,
        "WRITE_ADJACENT": o.write_adjacent,
        "ANGLES": o.cos is None,
        "AXES": 1 if o.pair_axis is None or o.positions is None else len(o.positions),
    }


def _cpu(o: Operands, limits: Limits) -> Plan | None:
    (batch, seq), pairs = o.q.shape[:2], pair_count(o)
    width = min(_CPU_WIDTH, 1 << pairs.bit_length() - 1)
    token_bytes = span_bytes(2 * math.ceil(pairs / width) * width, is_double=False)
    room = limits.local_bytes // token_bytes - 1  # beside one staged span
    if width < 2 or room < 1:
        return None
    each = max(1, min(room, seq, _FACTOR_BYTES // token_bytes)) if has_heads_first(o) else 1
    macros = _lane_macros(o, width) | {"ALIGNED": False, "OVERLAPS": pairs % width > 0}
    sizes = (math.ceil(seq / each), batch), (1, 1)
    return Plan(
        "rope_cpu", ("vectors.cl", "lanes.cl", "cpu.cl"), macros, *sizes, (each + 1) * token_bytes, (each,)
    )


def _gpu(o: Operands, width: int, limits: Limits) -> Plan | None:
    lanes, most = lane_count(o, width), min(_MOST_LANES, limits.group_items)
    if lanes > most:
        return None
    each, group = _heads_and_group(o, width)
    tokens, rows = o.q.shape[0] * o.q.shape[1], math.ceil((o.q.shape[2] + o.k.shape[2]) / each)
    height = max(1, min(group, most) // lanes)
    macros = _lane_macros(o, width) | {
        "ALIGNED": True,
        "HEADS_PER_ITEM": each,
        "HEADS_FIRST": has_heads_first(o),
    }
    sizes = (math.ceil(tokens * rows / height) * lanes, height), (lanes, height)
    return Plan("rope_gpu", ("vectors.cl", "lanes.cl", "gpu.cl"), macros, *sizes, 32, (tokens, rows))


def _heads_and_group(o: Operands, width: int) -> tuple[int, int]:
    """Heads to a work-item, and work-items to a group."""
    if width * o.q.element_size() < VECTOR_BYTES:
        # More heads keep as many bytes in flight.
        return (1, 64) if has_wide_gaps(o) else (8 if width == 1 else 4, 256)
    if o.cos is None:
        return 4, 64  # the heads share the arithmetic
    return 1, 32 if has_wide_gaps(o) else 256
