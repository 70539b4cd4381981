"""One call of the Triton kernels.

Checking a call, choosing its tiles and Triton's own dispatch take several times as long as the launch, so
they are done once for each layout, and later calls go straight to the compiled kernel.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import triton

from rope_backends._arguments import check_operands, check_written
from rope_backends._chain_arguments import check_backward, check_chain
from rope_backends._operands import (
    BACKWARD_TENSORS,
    CHAIN_TENSORS,
    OPERAND_TENSORS,
    Backward,
    Chain,
    Operands,
)
from rope_backends._vectors import VECTOR_BYTES
from rope_backends.triton._backward_tiling import backward_launches
from rope_backends.triton._calls import KernelCall
from rope_backends.triton._fused_tiling import fused_launches
from rope_backends.triton._tiling import launches

_FIELDS = len(Operands._fields)
_MOST_LAYOUTS = 4096
_Rest: TypeAlias = Chain | Backward | None  # what follows the Operands


class _Replay(NamedTuple):
    run: Callable[..., None]
    arguments: list[Any]  # with None for each tensor, so that no memory is held
    tensors: list[tuple[int, int]]  # each one's place among the arguments, and among the fields


class _Plan(NamedTuple):
    replays: list[_Replay]
    scratch: list[tuple[torch.Size, torch.dtype]]  # tensors that are new in each call, and follow the fields


_plans: dict[object, _Plan] = {}


def launch(*fields: Any) -> None:
    """Takes the fields of Operands, and for a fused call those of Chain too."""
    _run(Operands(*fields[:_FIELDS]), Chain(*fields[_FIELDS:]) if len(fields) > _FIELDS else None)


def launch_backward(*fields: Any) -> None:
    """Takes the fields of Operands, and those of Backward."""
    _run(Operands(*fields[:_FIELDS]), Backward(*fields[_FIELDS:]))


def _run(o: Operands, rest: _Rest) -> None:
    try:
        plan = _plans.get(layout := _layout(o, rest))
    except AttributeError:
        _check(o, rest)  # names the argument that is no tensor, at no cost to a good call
        raise
    if plan is None:
        _check(o, rest)
    read, written = _read_and_written(o, rest)
    check_written(read, written, in_place=not isinstance(rest, Backward))
    torch.autograd.graph.increment_version(written)
    with torch.cuda.device(o.q.get_device()):
        if plan is None:
            _launch_and_remember(o, rest, layout)
            return
        fields = (*o, *(rest or ()), *[o.q.new_empty(shape, dtype=dtype) for shape, dtype in plan.scratch])
        for run, template, tensors in plan.replays:
            arguments = template.copy()
            for place, field in tensors:
                arguments[place] = fields[field]
            run(*arguments)


def _read_and_written(o: Operands, rest: _Rest) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    read, written = [o.q, o.k], [o.q_out, o.k_out]
    if isinstance(rest, Backward):
        written += [x for x in (rest.dq_weight, rest.dk_weight) if x is not None]
        return [*read, rest.q_gradient, rest.k_gradient], written
    if rest and rest.v is not None and rest.v_out is not None:
        return [*read, rest.v], [*written, rest.v_out]
    return read, written


def _check(o: Operands, rest: _Rest) -> None:
    check_operands(o)
    if isinstance(rest, Backward):
        check_backward(o, rest)
    elif rest:
        check_chain(o, rest)
    if not (o.q.is_cuda or triton.knobs.runtime.interpret):
        raise ValueError("all tensors must be on one CUDA device")


def _layout(o: Operands, rest: _Rest) -> object:
    """All that the checks and the launches depend on."""
    count = BACKWARD_TENSORS if isinstance(rest, Backward) else CHAIN_TENSORS
    tensors: tuple[Any, ...] = o[:OPERAND_TENSORS] + (rest[:count] if rest else ())
    settings: tuple[Any, ...] = rest[count:] if rest else ()
    return (
        *[
            x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % VECTOR_BYTES)
            for x in tensors
        ],
        *(o.q_out is o.q, o.k_out is o.k, o.read_adjacent, o.write_adjacent),
        *(float(o.magnitude), operator.index(o.rotary_start), bool(o.conjugate)),
        *[x if x is None else float(x) for x in settings],
    )


def kernel_calls(o: Operands, rest: _Rest, interpreted: bool = False) -> list[KernelCall]:
    if isinstance(rest, Backward):
        return backward_launches(o, rest, interpreted)
    return fused_launches(o, rest, interpreted) if rest else launches(o, interpreted)


def _launch_and_remember(o: Operands, rest: _Rest, layout: object) -> None:
    # An object of its own for each field, so that one tensor given twice is not taken for a rule.
    given = (*o, *(rest or ()))
    fields: list[Any] = [x.detach() if isinstance(x, torch.Tensor) else x for x in given]
    fields[2:4] = [fields[i] if given[2 + i] is given[i] else fields[2 + i] for i in range(2)]
    own_rest = None if rest is None else type(rest)(*fields[_FIELDS:])
    calls = kernel_calls(Operands(*fields[:_FIELDS]), own_rest, not o.q.is_cuda)
    field_of = {id(x): number for number, x in enumerate(fields) if isinstance(x, torch.Tensor)}
    plan = _Plan([], [])
    for kernel, grid, arguments in calls:
        if (compiled := kernel[grid](**arguments)) is None:
            continue  # the interpreter compiles nothing
        ordered = [arguments[name] for name in kernel.arg_names]
        for x in ordered:
            if isinstance(x, torch.Tensor) and id(x) not in field_of:
                field_of[id(x)] = len(fields) + len(plan.scratch)
                plan.scratch.append((x.shape, x.dtype))
        tensors = [(place, field_of[id(x)]) for place, x in enumerate(ordered) if id(x) in field_of]
        template = [None if id(x) in field_of else x for x in ordered]
        plan.replays.append(_Replay(compiled[grid], template, tensors))
    if len(_plans) >= _MOST_LAYOUTS:
        _plans.clear()
    if plan.replays:
        _plans[layout] = plan
