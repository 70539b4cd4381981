"""From [batch, seq, heads, head_dim] to the order of axes that a function takes, and back. Never a copy."""

from collections.abc import Sequence

import torch

from rope_bench._operands.layouts import Placement

TOKEN_MAJOR = ("thd", "flat", "sd")
# The harness's axes that make up each of the function's.
_GROUPS: dict[str, tuple[tuple[int, ...], ...]] = {
    "bshd": ((0,), (1,), (2,), (3,)),
    "bhsd": ((0,), (2,), (1,), (3,)),
    "sbhd": ((1,), (0,), (2,), (3,)),
    "thd": ((0, 1), (2,), (3,)),
    "flat": ((0, 1), (2, 3)),
    "sd": ((0, 1, 2), (3,)),  # of one sequence and one head
}


def merges(view: Placement, outer: int) -> bool:
    """Whether an axis and the next can be viewed as one."""
    sizes, strides = view.shape[outer : outer + 2], view.strides[outer : outer + 2]
    return 0 in view.shape or 1 in sizes or strides[0] == sizes[1] * strides[1]


def can_view(view: Placement, order: str) -> bool:
    return all(merges(view, group[0]) for group in _GROUPS[order] if len(group) > 1)


def shape_in(order: str, shape: Sequence[int]) -> list[int]:
    return [torch.Size(shape[axis] for axis in group).numel() for group in _GROUPS[order]]


def ordered(tensor: torch.Tensor, order: str) -> torch.Tensor:
    if order in TOKEN_MAJOR:
        return tensor.view(shape_in(order, tensor.shape))
    return tensor if order == "bshd" else tensor.permute([axis for (axis,) in _GROUPS[order]])


def restored(tensor: torch.Tensor, order: str, shape: Sequence[int]) -> torch.Tensor:
    return tensor.view(shape) if order in TOKEN_MAJOR else ordered(tensor, order)
