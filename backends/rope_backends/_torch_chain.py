"""The fused chain in plain eager PyTorch: norm, rotation, fp8 and the paged store."""

from collections.abc import Callable

import torch
from torch import Tensor

from rope_backends._operands import Chain, Operands, parts_of

_FP8_LARGEST = 448.0


def run_chain(o: Operands, c: Chain, rotate: Callable[[Operands], None], may_pad: bool) -> None:
    parts = parts_of(o, c)
    q, k = (normed(part.x, part.weight, c) for part in parts[:2])
    rotate(o._replace(q=q, k=k, q_out=q, k_out=k))
    for part, y in zip(parts, (q, k, parts[-1].x), strict=False):
        y = y if part.scale is None else scaled(y, part.scale, c)
        if part.stored and c.slots is not None:
            _store(part.out, y, c.slots, may_pad)
        else:
            part.out.copy_(y)


def normed(x: Tensor, weight: Tensor | None, c: Chain) -> Tensor:
    """A new tensor, in float32 at least, even if the chain has no norm."""
    x = x.to(torch.promote_types(x.dtype, torch.float32), copy=True)
    if c.eps is None:
        return x
    x = x * torch.rsqrt(x.square().mean((2, 3) if c.by_token else 3, keepdim=True) + c.eps)
    return x if weight is None else x * (weight.view(-1, x.shape[3]).to(x.dtype) + c.norm_offset)


def scaled(y: Tensor, scale: Tensor, c: Chain) -> Tensor:
    y = y.to(torch.promote_types(y.dtype, torch.float32))
    y = y * scale if c.multiplies else y / scale
    return y.clamp(-_FP8_LARGEST, _FP8_LARGEST)  # torch's own cast does not always saturate


def _store(cache: Tensor, y: Tensor, slots: Tensor, may_pad: bool) -> None:
    rows = y.flatten(0, 1).to(cache.dtype)
    if cache.element_size() == 1:
        cache, rows = cache.view(torch.uint8), rows.view(torch.uint8)
    if may_pad and len(slots):
        # Filtering out the padding would wait for the device, so it stores a real token a second time.
        real = torch.where(slots >= 0, torch.arange(len(slots), device=slots.device), slots.argmax())
        rows = torch.where(slots.max() >= 0, rows[real], cache[0, 0])
        slots = slots[real].clamp(min=0)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows
