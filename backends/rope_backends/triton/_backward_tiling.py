"""Chooses the backward kernel's tiles and programs. The rules were measured on Hopper."""

from typing import Any, NamedTuple

import torch

from rope_backends._operands import Backward, Operands, parts_of
from rope_backends.triton import _backward
from rope_backends.triton._calls import INTERPRETED_TILE, KernelCall, power_of_two
from rope_backends.triton._forms import (
    MOST_ROWS,
    MOST_WARPS,
    common_unit,
    form_of,
    shared_arguments,
    tensor_arguments,
    token_room,
)

_SUMMED_AT_ONCE = 2**13  # elements of the shares


class _Shape(NamedTuple):
    tile_bytes: int
    thread_bytes: int
    programs: int
    stages: int
    bytes_ahead: int
    shares: bool


def _shape(by_token: bool) -> _Shape:
    return _Shape(4096, 32, 264, 3, 0, False) if by_token else _Shape(4096, 32, 1056, 3, 0, False)


def backward_launches(o: Operands, b: Backward, interpreted: bool = False) -> list[KernelCall]:
    c, shape = b.forward_chain(), _shape(b.by_token)
    tokens, size, elements = o.q.shape[0] * o.q.shape[1], o.q.element_size(), o.q.numel() + o.k.numel()
    if elements // o.q.shape[3] >= MOST_ROWS:
        raise ValueError("Triton's backward kernel takes fewer than 2^31 heads")
    room = INTERPRETED_TILE if interpreted else shape.tile_bytes // size
    if b.by_token:
        room = max(room, token_room(o, c))

    arguments = shared_arguments(o, c, interpreted)
    wide = torch.promote_types(o.q.dtype, torch.float32)
    gradients, totals = (b.q_gradient, b.k_gradient), (b.dq_weight, b.dk_weight)
    for name, part, gradient, total in zip("qk", parts_of(o, c), gradients, totals, strict=True):
        unit, form, programs = common_unit(part.x, gradient, part.out), None, 0
        if part.x.numel():
            form = form_of(o, c, part, unit, room, tokens, shape.shares)
            tiles = -(-tokens // form.tile_tokens) * -(-form.heads // form.tile_heads)
            programs = min(tiles, max(1, shape.programs * part.x.numel() // elements))
        for own, x in ((name, part.x), (f"{name}_grad", gradient), (f"d{name}", part.out)):
            arguments |= tensor_arguments(own, x, unit)
        shares = None if total is None else total.new_empty((programs, len(total)), dtype=wide)
        arguments |= {name.upper(): form, f"{name}_programs": programs, f"{name}_shares": shares}

    calls: list[KernelCall] = []
    if elements:
        looks_ahead = arguments["EARLY"] and shape.bytes_ahead
        arguments["ahead"] = -(-tokens * shape.bytes_ahead // (2 * elements * size)) if looks_ahead else None
        arguments["STAGES"] = shape.stages
        arguments["num_warps"] = min(MOST_WARPS, power_of_two(room * size // (32 * shape.thread_bytes)))
        calls.append(
            (_backward.backward, (arguments["q_programs"] + arguments["k_programs"], 1, 1), arguments)
        )
    if b.dq_weight is not None and b.dk_weight is not None:
        calls.append(_adding_up(arguments, b.dq_weight, b.dk_weight))
    return calls


def _adding_up(first: dict[str, Any], dq_weight: torch.Tensor, dk_weight: torch.Tensor) -> KernelCall:
    """`first` has the arguments of the kernel that makes the shares."""
    kept = "q_shares", "k_shares", "q_programs", "k_programs", "EARLY", "launch_pdl"
    arguments = {name: first[name] for name in kept if name in first}
    count = max(len(dq_weight), len(dk_weight), 1)
    columns = 8 if count <= 1024 else 32
    arguments |= {"dq_weight": dq_weight, "q_count": len(dq_weight), "COLUMNS": columns, "num_warps": 8}
    arguments |= {"dk_weight": dk_weight, "k_count": len(dk_weight), "ROWS": _SUMMED_AT_ONCE // columns}
    return _backward.add_up_shares, (-(-count // columns), 2, 1), arguments
