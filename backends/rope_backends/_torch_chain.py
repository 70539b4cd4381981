"""A fused chain in plain eager PyTorch: norm, rotation, fp8 and the paged store; and its backward pass."""

import torch
from torch import Tensor

from rope_backends._jobs import operands_of
from rope_backends._torch_rotation import rotate_eagerly
from rope_bench import Job

_FP8_LARGEST = 448.0
_OF_EACH = ("weight", "bias", "weight_grad", "bias_grad", "scale", "scales", "input")
_STAGE_TENSORS = ("v", "v_cache", "slots", *(f"{name}_{kind}" for name in "qkv" for kind in _OF_EACH))


class TorchChain:
    """It works on copies, in float32 at least."""

    def __init__(self, job: Job) -> None:
        self._case, self._operands = job.case, operands_of(job)
        self._forward_operands = operands_of(job, forward=True) if job.case.backward else self._operands
        self._rows = (2, 3) if job.case.norm == "token" else (3,)
        # A job makes a tensor when it is first asked for it, which must not be in a launch.
        self._own: dict[str, Tensor] = {
            name: getattr(job, name) for name in _STAGE_TENSORS if hasattr(job, name)
        }

    def forward(self) -> None:
        case, o = self._case, self._operands
        q, k = wide_copy(o.q), wide_copy(o.k)
        if case.norm != "none" and case.norm_place == "before":
            q, k = self._normed("q", q), self._normed("k", k)
        rotate_eagerly(o._replace(q=q, k=k, q_out=q, k_out=k))
        if case.norm_place == "after":
            q, k = self._normed("q", q), self._normed("k", k)
        self._finish("q", q, o.q_out)
        self._finish("k", k, o.k_out)
        if case.store == "kv":
            self._finish("v", self._own["v"], self._own["v_cache"])

    def backward(self) -> None:
        o, late = self._operands, self._case.norm_place == "after"
        q, k, dq, dk = map(wide_copy, (self._own["q_input"], self._own["k_input"], o.q, o.k))
        turn_back = o._replace(q=dq, k=dk, q_out=dq, k_out=dk)
        rotate_eagerly(self._forward_operands._replace(q=q, k=k, q_out=q, k_out=k) if late else turn_back)
        self._norm_backward("q", q, dq)
        self._norm_backward("k", k, dk)
        if late:
            rotate_eagerly(turn_back)
        o.q_out.copy_(dq)
        o.k_out.copy_(dk)

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x̂, and the reciprocal of the root."""
        x = x - x.mean(self._rows, keepdim=True) if self._case.centred else x
        reciprocal = torch.rsqrt(x.square().mean(self._rows, keepdim=True) + self._case.eps)
        return x * reciprocal, reciprocal

    def _weighted(self, name: str, x: Tensor) -> Tensor:
        if (weight := self._own.get(f"{name}_weight")) is None:
            return x
        weight = weight.view(-1, x.shape[3]).to(x.dtype)
        return x * (weight + self._case.norm_offset)

    def _normed(self, name: str, x: Tensor) -> Tensor:
        y, bias = self._weighted(name, self._statistics(x)[0]), self._own.get(f"{name}_bias")
        return y if bias is None else y + bias.view(-1, x.shape[3])

    def _norm_backward(self, name: str, x: Tensor, gradient: Tensor) -> None:
        """`gradient` becomes that of x."""
        normed, reciprocal = self._statistics(x)
        for kind, terms in (("weight", gradient * normed), ("bias", gradient)):
            if (total := self._own.get(f"{name}_{kind}_grad")) is not None:
                total.copy_(terms.sum(tuple(range(self._rows[0]))).flatten())
        z = self._weighted(name, gradient)
        inner = z - normed * (z * normed).mean(self._rows, keepdim=True)
        gradient.copy_(
            reciprocal * (inner - z.mean(self._rows, keepdim=True) if self._case.centred else inner)
        )

    def _finish(self, name: str, y: Tensor, out: Tensor) -> None:
        case = self._case
        if (scales := self._own.get(f"{name}_scales")) is not None:
            groups = wide_copy(y).unflatten(3, (scales.shape[3], y.shape[3] // scales.shape[3]))
            found = (groups.abs().amax(4).clamp(min=case.scale_floor) / _FP8_LARGEST).float()
            if case.scale_rounding == "power-of-two":
                found = ((found.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
            self._put(name, found, scales)
            y = scaled(groups, found[..., None], multiplies=False).flatten(3)
        elif (scale := self._own.get(f"{name}_scale")) is not None:
            y = scaled(y, scale, case.scale == "multiply")
        self._put(name, y, out)

    def _put(self, name: str, y: Tensor, out: Tensor) -> None:
        if name in self._case.store:
            _store(out, y, self._own["slots"], may_pad=self._case.padding != "none")
        else:
            out.copy_(y)


def wide_copy(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32), copy=True)


def scaled(y: Tensor, scale: Tensor, multiplies: bool) -> Tensor:
    y = y.to(torch.promote_types(y.dtype, torch.float32))
    y = y * scale if multiplies else y / scale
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
