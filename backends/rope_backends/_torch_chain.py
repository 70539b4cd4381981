"""The fused chain in plain eager PyTorch: norm, rotation, fp8 and the paged store."""

from collections.abc import Callable

import torch
from torch import Tensor

from rope_backends._jobs import operands_of
from rope_backends._operands import Operands
from rope_bench import Job, Launch

_FP8_LARGEST = 448.0


def chain_of(job: Job, rotate: Callable[[Operands], None]) -> Launch:
    case, plain = job.case, operands_of(job)
    wide = torch.promote_types(job.q.dtype, torch.float32)
    has_weights = case.norm != "none" and case.weights != "none"
    weights = {name: getattr(job, f"{name}_weight") for name in "qk" if has_weights}
    scales = {name: getattr(job, f"{name}_scale") for name in "qkv" if name in case.fp8}
    caches = {name: getattr(job, f"{name}_cache") for name in "kv" if name in case.store}
    outs = {name: getattr(job, f"{name}_out") for name in "qk" if name not in caches}
    values, slots = {"v": job.v} if "v" in caches else {}, job.slots if caches else None

    def normed(name: str, x: Tensor) -> Tensor:
        x = x.to(wide, copy=True)
        if case.norm == "none":
            return x
        x *= torch.rsqrt(x.square().mean((2, 3) if case.norm == "token" else 3, keepdim=True) + case.eps)
        return x * (weights[name].view(-1, case.head_dim).to(wide) + case.norm_offset) if weights else x

    def launch() -> None:
        q, k = normed("q", plain.q), normed("k", plain.k)
        rotate(plain._replace(q=q, k=k, q_out=q, k_out=k))
        for name, y in ({"q": q, "k": k} | values).items():
            if name in scales:
                y = y.to(wide) * scales[name] if case.scale == "multiply" else y.to(wide) / scales[name]
                y = y.clamp(-_FP8_LARGEST, _FP8_LARGEST)  # torch's own cast does not always saturate
            if slots is not None and name in caches:
                _store(caches[name], y, slots, may_pad=case.padding != "none")
            else:
                outs[name].copy_(y)

    return launch


def _store(cache: Tensor, y: Tensor, slots: Tensor, may_pad: bool) -> None:
    rows = y.flatten(0, 1).to(cache.dtype)
    if cache.element_size() == 1:
        cache, rows = cache.view(torch.uint8), rows.view(torch.uint8)
    if may_pad and len(slots):
        # Selecting the other tokens would wait for the device, so padding stores one of them again.
        real = torch.where(slots >= 0, torch.arange(len(slots), device=slots.device), slots.argmax())
        rows = torch.where(slots.max() >= 0, rows[real], cache[0, 0])
        slots = slots[real].clamp(min=0)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows
