"""Chooses a kernel and its tile for a plain rotation."""

import torch

from rope_backends._operands import Operands
from rope_backends._vectors import (
    VECTOR_BYTES,
    copied_channels,
    has_heads_first,
    has_wide_gaps,
    lane_count,
    pair_count,
    table_strides,
    vector_width,
)
from rope_backends.triton import _plain
from rope_backends.triton._calls import (
    INTERPRETED_TILE,
    KernelCall,
    inverse,
    named,
    power_of_two,
    rotation_arguments,
)

_THREADS = 128  # of a fast program
_GENERAL_TILE = 1024


def launches(o: Operands, interpreted: bool = False) -> list[KernelCall]:
    tensors = [(x, y) for x, y in ((o.q, o.q_out), (o.k, o.k_out)) if x.numel()]
    if tensors and (vector := vector_width(o)) and _fits_fast(o, vector):
        return [_fast(o, vector, interpreted)]
    return [_general(o, x, y, interpreted) for x, y in tensors]


def _general(o: Operands, x: torch.Tensor, y: torch.Tensor, interpreted: bool) -> KernelCall:
    head_dim, count = x.shape[3], x.numel() // x.shape[3]
    width = max(32, power_of_two(-(-head_dim // 2)))
    rows = max(
        1, min(INTERPRETED_TILE // width, power_of_two(count)) if interpreted else _GENERAL_TILE // width
    )
    arguments = (
        rotation_arguments(o, interpreted) | named("x", "bshc", x.stride()) | named("y", "bshc", y.stride())
    )
    arguments |= named("table", "bshc", table_strides(o)) | {
        "x": x,
        "y": y,
        "second_cos": o.second_cos,
        "second_sin": o.second_sin,
        "heads": x.shape[2],
        "head_dim": head_dim,
        "start": o.rotary_start,
        "pairs": pair_count(o),
        "read_adjacent": int(o.read_adjacent),
        "write_adjacent": int(o.write_adjacent),
        "copies": int(copied_channels(o) > 0),
        "ROWS": rows,
        "WIDTH": width,
    }
    return _plain.general, (-(-count // rows), 1, 1), arguments


def _fits_fast(o: Operands, vector: int) -> bool:
    longest = max(stride for x in (o.q, o.k, o.q_out, o.k_out) for stride in x.stride())
    return longest // vector < 2**31 and lane_count(o, vector) <= _THREADS


def _heads_a_thread(o: Operands, vector: int, has_idle_lanes: bool) -> int:
    # Narrow accesses take more heads to keep as many bytes in flight.
    heads = 1 if has_wide_gaps(o) else VECTOR_BYTES // (vector * o.q.element_size())
    # Heads share a thread's arithmetic, of which there is too much in these two cases.
    return 2 * heads if o.pair_axis is not None or (o.cos is None and has_idle_lanes) else heads


def _fast(o: Operands, vector: int, interpreted: bool) -> KernelCall:
    arguments, lanes = rotation_arguments(o, interpreted), lane_count(o, vector)
    width = power_of_two(lanes)
    each = _heads_a_thread(o, vector, width > lanes)
    tokens, rows_a_token = arguments["tokens"], -(-o.q.shape[2] // each) + -(-o.k.shape[2] // each)
    inner, all_threads = tokens if has_heads_first(o) else rows_a_token, tokens * rows_a_token * width
    threads = min(INTERPRETED_TILE // vector, power_of_two(all_threads)) if interpreted else _THREADS
    for name in ("q", "k", "q_out", "k_out"):
        x = getattr(o, name)
        # An empty tensor is never touched, but its pointer must look aligned.
        arguments[name] = x if x.numel() else o.q if o.q.numel() else o.k
        arguments |= named(name, "bsh", x.stride(), vector)
    arguments |= named("table", "bs", table_strides(o), vector) | {
        "seq_inverse": inverse(o.q.shape[1]),
        "inner": inner,
        "inner_inverse": inverse(inner),
        "heads": o.q.shape[2],
        "k_heads": o.k.shape[2],
        "length": o.q.shape[3] // vector,
        "start": o.rotary_start // vector,
        "half": pair_count(o) // vector,
        "lanes": lanes,
        "lane_bits": width.bit_length() - 1,
        "READ_ADJACENT": o.read_adjacent,
        "WRITE_ADJACENT": o.write_adjacent,
        "VECTOR": vector,
        "THREADS": threads,
        "HEADS": each,
        "COPIES": copied_channels(o) > 0,
        "HEADS_FIRST": has_heads_first(o),
        "num_warps": _THREADS // 32,
    }
    return _plain.fast, (-(-all_threads // threads), 1, 1), arguments
