"""Chooses the backward kernel's tiles and programs. The rules were measured on Hopper."""

from dataclasses import replace
from typing import Any

import torch
import triton

from rope_backends._operands import Backward, Operands, parts_of
from rope_backends._vectors import table_strides
from rope_backends.triton import _backward
from rope_backends.triton._calls import INTERPRETED_TILE, KernelCall, inverse, power_of_two
from rope_backends.triton._forms import (
    MOST_ROWS,
    MOST_WARPS,
    common_unit,
    form_of,
    heads_a_tile,
    shared_arguments,
    tensor_arguments,
)
from rope_backends.triton._tiles import Form

_STEP_BYTES = 2048  # of x; a norm over the token takes at least one token
_SUMMED_AT_ONCE = 2**13  # elements of the shares


def backward_launches(o: Operands, b: Backward, interpreted: bool = False) -> list[KernelCall]:
    c = b.forward_chain()
    (batch, seq, _, width), size = o.q.shape, o.q.element_size()
    tokens, elements = batch * seq, o.q.numel() + o.k.numel()
    if elements // width >= MOST_ROWS:
        raise ValueError("Triton's backward kernel takes fewer than 2^31 heads")
    room = INTERPRETED_TILE if interpreted else _STEP_BYTES // size
    if b.by_token:
        room = max(room, width * o.q.shape[2], width * o.k.shape[2])
    # No more programs than run at once, so that each has many steps for its share of dweight.
    thread_bytes, programs_at_once, stages = (80, 2, 3) if b.by_token else (32, 4, 4)
    processors, shared_bytes = _processors_and_shared_bytes(o.q)

    seq_first = min(batch, seq) > 1 and o.q.stride(0) < o.q.stride(1)
    inner = batch if seq_first else seq
    arguments = shared_arguments(o, c, interpreted)
    arguments |= {"SEQ_FIRST": seq_first, "seq": inner, "seq_inverse": inverse(inner)}
    wide = torch.promote_types(o.q.dtype, torch.float32)
    gradients, totals = (b.q_gradient, b.k_gradient), (b.dq_weight, b.dk_weight)
    for name, part, gradient, total in zip("qk", parts_of(o, c), gradients, totals, strict=True):
        unit, form, programs = common_unit(part.x, gradient, part.out), None, 0
        if part.x.numel():
            form = form_of(o, c, part, unit, room, tokens, many=False)
            form = _in_runs(form, room, tokens) if b.by_token else form
            steps = -(-tokens // form.tile_tokens) * (1 if b.by_token else -(-form.heads // form.tile_heads))
            programs = min(steps, max(1, processors * programs_at_once * part.x.numel() // elements))
        for own, x in ((name, part.x), (f"{name}_grad", gradient), (f"d{name}", part.out)):
            arguments |= tensor_arguments(own, x, unit)
        shares = None if total is None else total.new_empty((programs, len(total)), dtype=wide)
        arguments |= {name.upper(): form, f"{name}_programs": programs, f"{name}_shares": shares}

    calls: list[KernelCall] = []
    if elements:
        arguments["STAGES"] = max(1, min(stages, shared_bytes // _stage_bytes(o, room, b.by_token)))
        arguments["num_warps"] = min(MOST_WARPS, power_of_two(room * size // (32 * thread_bytes) or 1))
        grid = arguments["q_programs"] + arguments["k_programs"], 1, 1
        calls.append((_backward.backward, grid, arguments))
    if b.dq_weight is not None and b.dk_weight is not None:
        calls.append(_adding_up(arguments, b.dq_weight, b.dk_weight))
    return calls


def _processors_and_shared_bytes(x: torch.Tensor) -> tuple[int, int]:
    if not x.is_cuda:
        return 1, 2**17  # the interpreter runs one program at a time
    properties = triton.runtime.driver.active.utils.get_device_properties(x.get_device())
    return properties["multiprocessor_count"], properties["max_shared_mem"]


def _stage_bytes(o: Operands, room: int, by_token: bool) -> int:
    """At most what one step's loads take in shared memory: x, its gradient, and float32 factors."""
    elements = max(room, o.q.shape[3]) * power_of_two(o.q.shape[3]) // o.q.shape[3]
    shares_factors = by_token and not table_strides(o)[2] and o.second_cos is None
    return elements * (2 * o.q.element_size() + (4 if shares_factors else 8))


def _in_runs(form: Form, room: int, tokens: int) -> Form:
    """For a norm over the token, a step takes several tiles. Together they fill the room."""
    tile_tokens = min(power_of_two(room // (form.heads * form.width) + 1) // 2, power_of_two(tokens))
    return replace(
        form, tile_tokens=tile_tokens, tile_heads=heads_a_tile(form.heads, form.tile_heads, tokens)
    )


def _adding_up(first: dict[str, Any], dq_weight: torch.Tensor, dk_weight: torch.Tensor) -> KernelCall:
    """`first` has the arguments of the kernel that makes the shares."""
    kept = "q_shares", "k_shares", "q_programs", "k_programs", "EARLY", "launch_pdl"
    arguments = {name: first[name] for name in kept if name in first}
    count = max(len(dq_weight), len(dk_weight), 1)
    columns = 8 if count <= 1024 else 32
    arguments |= {"dq_weight": dq_weight, "q_count": len(dq_weight), "COLUMNS": columns, "num_warps": 8}
    arguments |= {"dk_weight": dk_weight, "k_count": len(dk_weight), "ROWS": _SUMMED_AT_ONCE // columns}
    return _backward.add_up_shares, (-(-count // columns), 2, 1), arguments
