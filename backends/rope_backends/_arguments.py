"""The checks on a call to one of our kernels. cuda/binding.cpp makes the same ones in C++."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from rope_backends._operands import Operands
from rope_backends._vectors import pair_count

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ADJACENT = {
    (read, written): (read == "adjacent", (written or read) == "adjacent")
    for read in ("half", "adjacent")
    for written in ("half", "adjacent", None)
}


def adjacency(pairing: str, output_pairing: str | None) -> tuple[bool, bool]:
    if (adjacent := _ADJACENT.get((pairing, output_pairing))) is None:
        raise ValueError("pairing and output_pairing must be 'half' or 'adjacent'")
    return adjacent


def check_constant_tables(cos: torch.Tensor | None, sin: torch.Tensor | None) -> None:
    if torch.is_grad_enabled() and any(getattr(table, "requires_grad", False) for table in (cos, sin)):
        raise ValueError("cos and sin get no gradient, so they must not require one")


def check_types(tensors: Mapping[str, object]) -> None:
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor) and (x is not None or name in ("q", "k")):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")


def check_devices(q: torch.Tensor, others: Iterable[torch.Tensor | None]) -> None:
    if any(x is not None and x.device != q.device for x in others):
        raise ValueError("all tensors must be on one CUDA device")


def check_operands(o: Operands) -> None:
    """Raises TypeError or ValueError. It looks at no value, so it never waits for the device."""
    q, k = o.q, o.k
    tensors = {n: getattr(o, n) for n in ("q", "k", "cos", "sin", "positions", "frequencies", "pair_axis")}
    check_types(tensors)
    if (
        q.dim() != 4
        or k.dim() != 4
        or (q.shape[:2], q.shape[3], q.dtype) != (k.shape[:2], k.shape[3], k.dtype)
    ):
        raise ValueError("q and k must be [batch, seq, heads, head_dim], and differ in heads alone")
    if q.dtype not in FLOATS:
        raise ValueError("tensors must be float16, bfloat16, float32 or float64")
    check_devices(q, tensors.values())
    if (o.cos is None) != (o.sin is None) or (o.cos is None) == (o.frequencies is None):
        raise ValueError("give either cos and sin, or frequencies")
    if o.cos is not None and o.sin is not None:
        _check_tables(o, o.cos, o.sin)
    elif (
        (f := o.frequencies) is None
        or f.dtype != torch.int64
        or f.dim() != 2
        or len(f) != 2
        or not f.is_contiguous()
    ):
        raise ValueError("frequencies must come from pack_frequencies")
    pairs, head_dim = pair_count(o), q.shape[3]
    if pairs == 0 or o.rotary_start < 0 or o.rotary_start + 2 * pairs > head_dim:
        raise ValueError(
            f"the rotated span does not fit in the head: "
            f"{pairs} pairs from channel {o.rotary_start} of {head_dim}"
        )
    if o.positions is not None:
        _check_positions(o, o.positions, pairs)
    elif o.pair_axis is not None:
        raise ValueError("pair_axis needs positions")


def _broadcasts(size: int, to: int) -> bool:
    return size == 1 or size == to


def _check_tables(o: Operands, cos: torch.Tensor, sin: torch.Tensor) -> None:
    if cos.shape != sin.shape or cos.dtype != sin.dtype:
        raise ValueError("cos and sin must have one shape and dtype")
    if cos.dtype not in (o.q.dtype, torch.float32):
        raise ValueError("tables must be float32, or of q's dtype")
    if cos.dim() != 2 and (cos.dim() != 4 or o.positions is not None):
        raise ValueError("tables must be [rows, pairs], or without positions [batch, seq, heads, pairs]")
    if cos.numel() and any(
        n != 1 and a != b for n, a, b in zip(cos.shape, cos.stride(), sin.stride(), strict=True)
    ):
        raise ValueError("cos and sin must have the same strides")
    if o.magnitude != 1:
        raise ValueError("magnitude goes with frequencies; tables must include it")
    if cos.dim() == 2 and o.positions is None and cos.shape[0] < o.q.shape[1]:
        raise ValueError("the tables have fewer rows than q has tokens")
    if cos.dim() == 4:
        against_k = o.k.shape[2] == 0 or _broadcasts(cos.shape[2], o.k.shape[2])
        if not (against_k and all(_broadcasts(cos.shape[axis], o.q.shape[axis]) for axis in range(3))):
            raise ValueError("the tables do not broadcast against q and k")


def _check_positions(o: Operands, positions: torch.Tensor, pairs: int) -> None:
    shaped = positions.dim() in (2, 3) and _broadcasts(positions.shape[-2], o.q.shape[0])
    if positions.dtype != torch.int64 or not shaped or positions.shape[-1] != o.q.shape[1]:
        raise ValueError("positions must be int64 [batch, seq] or [axes, batch, seq]")
    axes = positions.shape[0] if positions.dim() == 3 else 1
    if axes == 0 or (axes > 1 and o.pair_axis is None):
        raise ValueError("positions with several axes need pair_axis")
    if (axis := o.pair_axis) is not None and (
        axis.dtype != torch.int64 or axis.shape != (pairs,) or not axis.is_contiguous()
    ):
        raise ValueError("pair_axis must be contiguous int64 [pairs]")


def check_written(inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor], in_place: bool) -> None:
    """With `in_place`, each result may be its own input."""
    starts = [x.data_ptr() if x.numel() else None for x in (*inputs, *results)]
    for i, start in enumerate(starts[len(inputs) :]):
        if start and starts.count(start) > 1 + (in_place and starts[i] == start):
            raise ValueError(
                "a result is the same memory as another tensor, which would be rotated twice or lost"
            )
    for x in results:
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError("a tensor that requires grad cannot be overwritten; use rotate, not rotate_")
        if (
            0 in x.stride()
            and x.numel()
            and any(n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True))
        ):
            raise ValueError("an expanded tensor cannot be overwritten")
