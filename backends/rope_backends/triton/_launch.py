"""One call of the Triton kernels.

Checking a call, choosing its tiles and Triton's own dispatch take several times as long as the launch, so
they are done once for each layout, and later calls go straight to the compiled kernel.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

from rope_backends._arguments import check_operands, check_overwritten
from rope_backends._operands import Operands
from rope_backends._vectors import VECTOR_BYTES
from rope_backends.triton._tiling import launches

_TENSOR_FIELDS = Operands._fields.index("magnitude")
_MOST_LAYOUTS = 4096


class _Replay(NamedTuple):
    run: Callable[..., None]
    arguments: list[Any]  # with None for each tensor, so that no memory is held
    tensors: list[tuple[int, int]]  # each one's place among the arguments, and among the fields


_replays: dict[object, list[_Replay]] = {}


def launch(*fields: Any) -> None:
    """Takes the fields of Operands."""
    o = Operands(*fields)
    try:
        replays = _replays.get(layout := _layout(o))
    except AttributeError:
        check_operands(o)  # names the argument that is no tensor, at no cost to a good call
        raise
    if replays is None:
        check_operands(o)
        if not (o.q.is_cuda or triton.knobs.runtime.interpret):
            raise ValueError("all tensors must be on one CUDA device")
    if o.q_out is o.q:
        check_overwritten(o.q, o.k)
        torch.autograd.graph.increment_version((o.q, o.k))
    with torch.cuda.device(o.q.get_device()):
        if replays is None:
            _launch_and_remember(o, layout)
        for run, template, tensors in replays or ():
            arguments = template.copy()
            for place, field in tensors:
                arguments[place] = o[field]
            run(*arguments)


def _layout(o: Operands) -> object:
    """All that the checks and the launches depend on."""
    tensors: tuple[Any, ...] = o[:_TENSOR_FIELDS]
    return (
        *[
            x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % VECTOR_BYTES)
            for x in tensors
        ],
        *(o.q_out is o.q, o.read_adjacent, o.write_adjacent),
        *(float(o.magnitude), operator.index(o.rotary_start), bool(o.conjugate)),
    )


def _launch_and_remember(o: Operands, layout: object) -> None:
    # An object of its own for each field, so that one tensor given twice is not taken for a rule.
    fields: list[Any] = [x.detach() if isinstance(x, torch.Tensor) else x for x in o]
    if o.q_out is o.q:
        fields[2:4] = fields[:2]
    field_of = {id(x): number for number, x in enumerate(fields) if isinstance(x, torch.Tensor)}
    replays = []
    for kernel, programs, arguments in launches(Operands(*fields), interpreted=not o.q.is_cuda):
        if (compiled := kernel[(programs,)](**arguments)) is None:
            continue  # the interpreter compiles nothing
        ordered = [arguments[name] for name in kernel.arg_names]
        tensors = [(place, field_of[id(x)]) for place, x in enumerate(ordered) if id(x) in field_of]
        template = [None if id(x) in field_of else x for x in ordered]
        replays.append(_Replay(compiled[programs, 1, 1], template, tensors))
    if len(_replays) >= _MOST_LAYOUTS:
        _replays.clear()
    if replays:
        _replays[layout] = replays
