"""Whether a case fits in a device's memory."""

import psutil
import torch

from rope_bench._cases.case import ITEM_SIZES, ROW_TABLES, Case, element_count, table_dtype
from rope_bench._cases.scaling import context_length
from rope_bench._errors import Unsupported
from rope_bench._inputs import layouts
from rope_bench._inputs.memory import wraps_32_bits

_SMALL_BYTES = 2**28
_CHECKING_BYTES = 2 * 2**30


def is_small(case: Case, device: str) -> bool:
    """Whether any device has room for it, so that running out of memory is the kernel's doing."""
    return _needed_bytes(case, device) < _SMALL_BYTES


def refuse_if_too_large(case: Case, device: str) -> None:
    """Raise Unsupported, before anything is allocated, for a case that does not fit."""
    if (needed := _needed_bytes(case, device)) < _SMALL_BYTES:
        return
    if device == "cpu":
        free = psutil.virtual_memory().available
    else:
        torch.cuda.empty_cache()
        needed, free = needed + _CHECKING_BYTES, torch.cuda.mem_get_info(device)[0]
    if needed > free:
        raise Unsupported(f"needs {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} GiB is free")


def _needed_bytes(case: Case, device: str) -> int:
    size, dtype = ITEM_SIZES[case.dtype], getattr(torch, case.dtype)
    if device == "cpu":
        # Running out of host memory cannot be caught, so leave room for float32 temporaries.
        return element_count(case) * (3 * size + 16) + _table_bytes(case)
    spans = (
        max(v.end for v in views.values()) + 2**31 * wraps_32_bits(views, dtype)
        for views in layouts.place(case, case.layout)
    )
    return sum(spans) * size * (1 if case.inplace else 2) + _table_bytes(case)


def _table_bytes(case: Case) -> int:
    """cos and sin by row, as made and as handed over. They can be vast beside a tiny or empty tensor."""
    if case.source not in ROW_TABLES:
        return 0
    rows = case.spare_rows + (context_length(case) if case.source == "position-table" else case.seq)
    return 2 * rows * case.rotary_dim * ITEM_SIZES[table_dtype(case)]
