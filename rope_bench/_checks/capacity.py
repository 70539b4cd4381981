"""Whether a case fits in a device's memory."""

from rope_bench._cases.case import ITEM_SIZES, element_count
from rope_bench._errors import Unsupported
from rope_bench._operands.memory import wraps_32_bits
from rope_bench._stages.operation import Operation

_SMALL_BYTES = 2**28
_CHECKING_BYTES = 2 * 2**30


def is_small(operation: Operation) -> bool:
    """Whether any device has room for it, so that running out of memory is the kernel's doing."""
    return _held_bytes(operation) < _SMALL_BYTES


def refuse_if_too_large(operation: Operation) -> None:
    """Raise Unsupported, before anything is allocated, for a case that does not fit."""
    if not is_small(operation):
        device = operation.kernel_device
        needed, free = _held_bytes(operation) + _CHECKING_BYTES * (device.kind == "gpu"), device.free_bytes()
        if needed > free:
            raise Unsupported(f"needs {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} GiB is free")


def _held_bytes(operation: Operation) -> int:
    case, operands = operation.case, [operand for operand in operation.operands.values() if operand.needed]
    if operation.kernel_device.forbids_pages:
        # Gaps cost nothing. Running out of host memory cannot be caught, so leave room for temporaries.
        spare = element_count(case) * (16 + ITEM_SIZES[case.dtype] * (1 if case.inplace else -1))
        return spare + sum(2 * operand.size * operand.dtype.itemsize for operand in operands)
    # Of operands that share a buffer, the last ends it.
    return sum(
        (o.placement.end + 2**31 * wraps_32_bits([o.placement], o.dtype)) * o.dtype.itemsize
        for o in {operand.buffer or operand.name: operand for operand in operands}.values()
    )
