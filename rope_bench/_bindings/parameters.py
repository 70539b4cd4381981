"""What a function gets for each name. docs/backends.md describes them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from rope_bench._bindings.declaration import Declaration
from rope_bench._bindings.job import Job
from rope_bench._cases.case import INDEXED_TABLES
from rope_bench._cases.scaling import rope_config
from rope_bench._operands.operand import Operand, constant
from rope_bench._stages.operation import Operation, stage_classes
from rope_bench._stages.rotation.factors import widen


class Call(NamedTuple):
    job: Job
    declared: Declaration
    names: set[str]


def ordered(tensor: Any, declared: Declaration) -> Any:
    """From the harness's order of axes to the function's, or back."""
    swap = declared.order == "bhsd" and isinstance(tensor, torch.Tensor) and tensor.dim() == 4
    return tensor.transpose(1, 2) if swap else tensor


def _table(call: Call, name: str) -> Any:
    case, table = call.job.case, getattr(call.job, name)
    if call.declared.tables == "full" and case.source == "batch-table":
        return call.job._derived({f"wide {name}": partial(_widened, name)})[f"wide {name}"]
    if call.declared.tables != "broadcast":
        return table
    if case.source in INDEXED_TABLES:
        table = table[None, : case.seq if case.source == "table" else 1]
    return ordered(table if case.source == "head-table" else table[:, :, None], call.declared)


def _widened(name: str, operation: Operation) -> Operand:
    table = operation.rotation.tables[name == "sin"]
    wide = widen(table, table, operation.case.output_pairing)
    return constant(name, wide.dtype, tuple(wide.shape), lambda: wide)


def _named(name: str) -> Callable[[Call], Any]:
    """The axis of that name, or else the job's attribute."""
    return lambda call: getattr(call.job.case if hasattr(call.job.case, name) else call.job, name)


TENSORS = ("x", "q", "k", "out")
# Supplied with or without a default. This list is closed: a new name would change what functions receive.
ALWAYS: dict[str, Callable[[Call], Any]] = {
    "cos": lambda call: _table(call, "cos"),
    "sin": lambda call: _table(call, "sin"),
    "positions": lambda call: call.job.positions if "pair_axis" in call.names else call.job.positions[0],
    "config": lambda call: rope_config(call.job.case),
    "interleaved": lambda call: call.job.case.pairing == "adjacent",
    "use_1_row_sin_cos": lambda call: call.job.case.source == "one-row",
    **{name: _named(name) for name in ("inv_freq", "base", "magnitude", "pair_axis")},
    **{name: _named(name) for name in ("rotary_dim", "rotary_start", "conjugate", "inplace")},
}
# Supplied only to a parameter with no default.
ON_DEMAND = {name: _named(name) for stage in stage_classes().values() for name in stage.parameters}
PARAMETERS = ALWAYS | ON_DEMAND
