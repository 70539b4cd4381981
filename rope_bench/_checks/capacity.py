"""Whether a case fits in a device's memory."""

import math
import re

from rope_bench._cases.case import ITEM_SIZES, Case, element_count
from rope_bench._devices.blame import EXHAUSTED
from rope_bench._errors import Unsupported
from rope_bench._operands.memory import wraps_32_bits
from rope_bench._stages.operation import Operation

_SMALL_BYTES = 2**28  # any device has room for this much
_MOST_SPANS = 16  # one temporary in float64 or complex128 stays well within this
_CHECKING_BYTES = 2 * 2**30


def excuses(operation: Operation, error: BaseException, jobs: int = 1) -> bool:
    """Whether a kernel's error means that the device is out of memory, and not that it asked for too much."""
    # A sparse case is small on a CPU, but a kernel may rightly copy its whole span.
    span = sum(o.placement.end * o.dtype.itemsize for o in operation.operands.values() if o.needed)
    if not isinstance(error, EXHAUSTED) or max(span, _held_bytes(operation)) * jobs < _SMALL_BYTES:
        return False
    request = re.search(r"allocate ([\d.]+) ([KMGTPE])iB", str(error))
    asked = float(request[1]) * 1024 ** (1 + "KMGTPE".index(request[2])) if request else None
    return (asked or operation.kernel_device.free_bytes()) <= _MOST_SPANS * max(span, _SMALL_BYTES)


def has_room_twice(operation: Operation) -> bool:
    """For a second copy of its inputs, and a graph's own memory."""
    return _held_bytes(operation) < _CHECKING_BYTES


def refuse_if_too_large(operation: Operation) -> None:
    """Raise Unsupported, before anything is allocated, for a case that does not fit."""
    if (held := max(_held_bytes(operation), _bytes_if_not_empty(operation.case))) >= _SMALL_BYTES:
        device = operation.kernel_device
        needed, free = held + (_CHECKING_BYTES if device.kind == "gpu" else 0), device.free_bytes()
        if needed > free:
            raise Unsupported(f"needs {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} GiB is free")


def _bytes_if_not_empty(case: Case) -> int:
    """Of an empty case with one entry along each empty axis. Positions and indices grow with the others."""
    sizes = case.batch, case.seq, case.heads + case.k_heads, case.head_dim, ITEM_SIZES[case.dtype]
    return math.prod(max(size, 1) for size in sizes) if 0 in sizes else 0


def _held_bytes(operation: Operation) -> int:
    case, operands = operation.case, [operand for operand in operation.operands.values() if operand.needed]
    if operation.kernel_device.forbids_pages:
        # Gaps cost nothing. Running out of host memory cannot be caught, so leave room for temporaries.
        spare = element_count(case) * (16 + ITEM_SIZES[case.dtype] * (1 if case.inplace else -1))
        return spare + sum(2 * operand.size * operand.dtype.itemsize for operand in operands)
    # Of operands that share a buffer, the last ends it.
    return sum(
        (o.placement.end + (2**31 if wraps_32_bits([o.placement], o.dtype) else 0)) * o.dtype.itemsize
        for o in {operand.buffer or operand.name: operand for operand in operands}.values()
    )
