"""One call of the Triton kernels.

Checking a call, choosing its tiles and Triton's own dispatch take several times as long as the launch, so
they are done once for each layout, and later calls go straight to the compiled kernel.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton

from rope_backends._arguments import check_operands, check_written
from rope_backends._chain_arguments import check_chain
from rope_backends._operands import CHAIN_TENSORS, OPERAND_TENSORS, Chain, Operands
from rope_backends._vectors import VECTOR_BYTES
from rope_backends.triton._fused_tiling import fused_launches
from rope_backends.triton._tiling import launches

_FIELDS = len(Operands._fields)
_MOST_LAYOUTS = 4096


class _Replay(NamedTuple):
    run: Callable[..., None]
    arguments: list[Any]  # with None for each tensor, so that no memory is held
    tensors: list[tuple[int, int]]  # each one's place among the arguments, and among the fields


_replays: dict[object, list[_Replay]] = {}


def launch(*fields: Any) -> None:
    """Takes the fields of Operands, and for a fused call those of Chain too."""
    o, c = _split(fields)
    try:
        replays = _replays.get(layout := _layout(o, c))
    except AttributeError:
        _check(o, c)  # names the argument that is no tensor, at no cost to a good call
        raise
    if replays is None:
        _check(o, c)
    read, written = [o.q, o.k], [o.q_out, o.k_out]
    if c and c.v is not None and c.v_out is not None:
        read, written = [*read, c.v], [*written, c.v_out]
    check_written(read, written)
    torch.autograd.graph.increment_version(written)
    with torch.cuda.device(o.q.get_device()):
        if replays is None:
            _launch_and_remember(fields, layout)
        for run, template, tensors in replays or ():
            arguments = template.copy()
            for place, field in tensors:
                arguments[place] = fields[field]
            run(*arguments)


def _split(fields: Sequence[Any]) -> tuple[Operands, Chain | None]:
    return Operands(*fields[:_FIELDS]), Chain(*fields[_FIELDS:]) if len(fields) > _FIELDS else None


def _check(o: Operands, c: Chain | None) -> None:
    check_operands(o)
    if c is not None:
        check_chain(o, c)
    if not (o.q.is_cuda or triton.knobs.runtime.interpret):
        raise ValueError("all tensors must be on one CUDA device")


def _layout(o: Operands, c: Chain | None) -> object:
    """All that the checks and the launches depend on."""
    tensors: tuple[Any, ...] = o[:OPERAND_TENSORS] + (c[:CHAIN_TENSORS] if c else ())
    return (
        *[
            x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % VECTOR_BYTES)
            for x in tensors
        ],
        *(o.q_out is o.q, o.k_out is o.k, o.read_adjacent, o.write_adjacent),
        *(float(o.magnitude), operator.index(o.rotary_start), bool(o.conjugate)),
        c and (c.eps is not None and (float(c.eps), float(c.norm_offset)), c.by_token, c.multiplies),
    )


def _launch_and_remember(given: Sequence[Any], layout: object) -> None:
    # An object of its own for each field, so that one tensor given twice is not taken for a rule.
    fields = [x.detach() if isinstance(x, torch.Tensor) else x for x in given]
    fields[2:4] = [fields[i] if given[2 + i] is given[i] else fields[2 + i] for i in range(2)]
    field_of = {id(x): number for number, x in enumerate(fields) if isinstance(x, torch.Tensor)}
    (o, c), replays = _split(fields), []
    interpreted = not o.q.is_cuda
    for kernel, grid, arguments in fused_launches(o, c, interpreted) if c else launches(o, interpreted):
        if (compiled := kernel[grid](**arguments)) is None:
            continue  # the interpreter compiles nothing
        ordered = [arguments[name] for name in kernel.arg_names]
        tensors = [(place, field_of[id(x)]) for place, x in enumerate(ordered) if id(x) in field_of]
        template = [None if id(x) in field_of else x for x in ordered]
        replays.append(_Replay(compiled[grid], template, tensors))
    if len(_replays) >= _MOST_LAYOUTS:
        _replays.clear()
    if replays:
        _replays[layout] = replays
