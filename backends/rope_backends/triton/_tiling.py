"""Chooses a kernel and its tile for one call."""

from typing import Any

import torch
import triton.language as tl

from rope_backends._operands import Operands
from rope_backends._vectors import VECTOR_BYTES, is_vectorisable, pair_count, table_strides
from rope_backends.triton import _kernels

_VECTORS_PER_WARP = 64  # of the pairs' first elements: two for each thread
# Every warp of a program would compute the same angles, so with angles a program is one warp.
_TABLE_WARPS, _ANGLE_WARPS = 8, 1
_GENERAL_TILE = 1024
_INTERPRETED_TILE = 2**16  # a program costs the interpreter the same at any size


def launches(o: Operands, interpreted: bool = False) -> list[tuple[Any, int, dict[str, Any]]]:
    """Each kernel to run, with its number of programs and its arguments."""
    tensors = [(x, y) for x, y in ((o.q, o.q_out), (o.k, o.k_out)) if x.numel()]
    if tensors and is_vectorisable(o):
        return [_fast(o, VECTOR_BYTES // o.q.element_size(), interpreted)]
    return [_general(o, x, y, interpreted) for x, y in tensors]


def _shared(o: Operands) -> dict[str, Any]:
    positions = o.positions
    strides = [0, 0, 0]
    if positions is not None:
        strides = [
            0,
            *(step * (size > 1) for size, step in zip(positions.shape, positions.stride(), strict=True)),
        ][-3:]
    return {
        "cos": o.cos,
        "sin": o.sin,
        "rows": o.cos.shape[0] if o.cos is not None and o.cos.dim() == 2 else o.q.shape[1],
        "positions": positions,
        **dict(zip(("position_axis", "position_b", "position_s"), strides, strict=True)),
        "axes": positions.shape[0] if positions is not None and positions.dim() == 3 else 1,
        "frequencies": o.frequencies,
        "pair_axis": o.pair_axis,
        "magnitude": float(o.magnitude),
        "conjugate": int(o.conjugate),
        "tokens": o.q.shape[0] * o.q.shape[1],
        "seq": o.q.shape[1],
        "REAL": tl.float64 if o.q.dtype == torch.float64 else tl.float32,
    }


def _named(name: str, axes: str, strides: tuple[int, ...], unit: int = 1) -> dict[str, int]:
    return {f"{name}_{axis}": stride // unit for axis, stride in zip(axes, strides, strict=False)}


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _general(
    o: Operands, x: torch.Tensor, y: torch.Tensor, interpreted: bool
) -> tuple[Any, int, dict[str, Any]]:
    head_dim, count = x.shape[3], x.numel() // x.shape[3]
    width = max(32, _power_of_two(-(-head_dim // 2)))
    rows = max(
        1, min(_INTERPRETED_TILE // width, _power_of_two(count)) if interpreted else _GENERAL_TILE // width
    )
    arguments = _shared(o) | _named("x", "bshc", x.stride()) | _named("y", "bshc", y.stride())
    arguments |= _named("table", "bshc", table_strides(o)) | {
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
        "copies": int(y is not x and head_dim > 2 * pair_count(o)),
        "ROWS": rows,
        "WIDTH": width,
    }
    return _kernels.general, -(-count // rows), arguments


def _fast(o: Operands, vector: int, interpreted: bool) -> tuple[Any, int, dict[str, Any]]:
    arguments, pairs, head_dim = _shared(o), pair_count(o), o.q.shape[3]
    all_heads, width = o.q.shape[2] + o.k.shape[2], max(32, _power_of_two(pairs))
    warps = _ANGLE_WARPS if o.cos is None else _TABLE_WARPS
    # A tile of one token and one head does not compile.
    room = max(2, (_INTERPRETED_TILE if interpreted else warps * _VECTORS_PER_WARP * vector) // width)
    heads = min(room, max(8, _power_of_two(all_heads)))
    tokens = min(room // heads, _power_of_two(arguments["tokens"])) if interpreted else room // heads
    for name in ("q", "k", "q_out", "k_out"):
        x = getattr(o, name)
        # An empty tensor is never touched, but its pointer must look aligned.
        arguments[name] = x if x.numel() else o.q if o.q.numel() else o.k
        arguments |= _named(name, "bsh", x.stride(), vector)
    arguments |= _named("table", "bs", table_strides(o), vector) | {
        "heads": o.q.shape[2],
        "k_heads": o.k.shape[2],
        "head_dim": head_dim // vector,
        "start": o.rotary_start // vector,
        "pairs": pairs // vector,
        "READ_ADJACENT": o.read_adjacent,
        "WRITE_ADJACENT": o.write_adjacent,
        "VECTOR": vector,
        "TOKENS": tokens,
        "HEADS": heads,
        "PAIRS": width,
        "COPIED": _power_of_two(head_dim) if o.q_out is not o.q and head_dim > 2 * pairs else 0,
        "num_warps": warps,
    }
    return _kernels.fast, -(-arguments["tokens"] // tokens) * -(-all_heads // heads), arguments
