"""A call, in the one form that all four of our kernels take."""

from typing import NamedTuple

import torch


class Operands(NamedTuple):
    """Tables are [rows, pairs]; or, without `positions`, broadcast to [batch, seq, heads, pairs]."""

    q: torch.Tensor
    k: torch.Tensor
    q_out: torch.Tensor
    k_out: torch.Tensor
    cos: torch.Tensor | None
    sin: torch.Tensor | None
    second_cos: torch.Tensor | None  # for a pair's second output, if it has factors of its own
    second_sin: torch.Tensor | None
    positions: torch.Tensor | None  # [axes, batch, seq]
    frequencies: torch.Tensor | None  # from `pack_frequencies`, in place of tables
    pair_axis: torch.Tensor | None
    magnitude: float
    read_adjacent: bool
    write_adjacent: bool
    rotary_start: int
    conjugate: bool


def split_pairs(span: torch.Tensor, adjacent: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of each pair's first and second channel."""
    pairs = span.shape[-1] // 2
    return (span[..., 0::2], span[..., 1::2]) if adjacent else (span[..., :pairs], span[..., pairs:])
