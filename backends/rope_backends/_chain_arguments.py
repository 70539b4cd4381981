"""The checks on the other stages of a fused call. cuda/binding.cpp makes the same ones in C++."""

from typing import Any

import torch
from torch import Tensor

from rope_backends._arguments import check_devices, check_types
from rope_backends._operands import BACKWARD_TENSORS, CHAIN_TENSORS, Backward, Chain, Operands, parts_of


def check_chain(o: Operands, c: Chain) -> None:
    """Follows `check_operands`."""
    tensors: dict[str, Any] = {"q_out": o.q_out, "k_out": o.k_out}
    tensors |= zip(c._fields, c[:CHAIN_TENSORS], strict=False)
    check_types(tensors)
    check_devices(o.q, tensors.values())
    _check_norm(o, c)
    if c.slots is not None:
        _check_store(o, c, c.slots)
    for part in parts_of(o, c):
        if part.scale is not None and (part.scale.dtype != torch.float32 or part.scale.numel() != 1):
            raise ValueError("a scale must be a float32 tensor of one element")
        if part.out.dtype != (o.q.dtype if part.scale is None else torch.float8_e4m3fn):
            raise ValueError(
                "a result needs a tensor of float8_e4m3fn if it has a scale, and else of q's dtype"
            )
        if not part.stored and part.out.shape != part.x.shape:
            raise ValueError("q_out and k_out must be shaped like q and k")


def check_backward(o: Operands, b: Backward) -> None:
    """Follows `check_operands`."""
    tensors: dict[str, Any] = dict(zip(b._fields, b[:BACKWARD_TENSORS], strict=False))
    check_types(tensors)
    check_devices(o.q, tensors.values())
    check_chain(o, b.forward_chain())
    for x, gradient in ((o.q, b.q_gradient), (o.k, b.k_gradient)):
        if (gradient.shape, gradient.dtype) != (x.shape, x.dtype):
            raise ValueError("the results' gradients must have the shapes and dtype of q and k")
    if b.dq_weight is None and b.dk_weight is None:
        return
    for weight, result in ((b.q_weight, b.dq_weight), (b.k_weight, b.dk_weight)):
        if weight is None or result is None or not _is_dense(result, weight.dtype, weight.shape):
            raise ValueError("dq_weight and dk_weight go together, each contiguous and like its weight")


def _check_norm(o: Operands, c: Chain) -> None:
    if (c.q_weight is None) != (c.k_weight is None) or (c.eps is None and c.q_weight is not None):
        raise ValueError("a norm takes eps, alone or with both q_weight and k_weight")
    if c.q_weight is None or c.k_weight is None:
        return
    if c.q_weight.dtype != c.k_weight.dtype or c.q_weight.dtype not in (o.q.dtype, torch.float32):
        raise ValueError("weights must be both float32, or both of q's dtype")
    for x, weight in ((o.q, c.q_weight), (o.k, c.k_weight)):
        if not _is_dense(weight, weight.dtype, (x.shape[3] * (x.shape[2] if c.by_token else 1),)):
            raise ValueError("weights must be contiguous: [head_dim], or by token [heads * head_dim]")


def _check_store(o: Operands, c: Chain, slots: Tensor) -> None:
    k, k_cache = o.k, o.k_out
    if not _is_dense(slots, torch.int64, (k.shape[0] * k.shape[1],)):
        raise ValueError("slots must be contiguous int64 [tokens]")
    if k_cache.shape[2:] != k.shape[2:]:
        raise ValueError("k_cache must be [pages, page, k_heads, head_dim]")
    if c.v is None or c.v_out is None:
        return
    if c.v.shape[:-1] != k.shape[:3] or c.v.dtype != k.dtype:
        raise ValueError("v must differ from k in its width alone")
    if c.v_out.shape != (*k_cache.shape[:3], c.v.shape[3]):
        raise ValueError("v_cache must be shaped like k_cache, but as wide as v")


def _is_dense(x: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return x.dtype == dtype and x.shape == shape and x.is_contiguous()
