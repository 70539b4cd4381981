"""q, k and v: the inputs that pass through the stages, and the places for their results."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray

from rope_bench._cases.case import MIXED_LAYOUTS, Case, digest, is_sparse, stages_of
from rope_bench._devices.device import Device
from rope_bench._operands.layouts import Placement, laid_out, place
from rope_bench._operands.operand import Operand, Piece, Role
from rope_bench._stages.rotation.oracle import Rotation
from rope_bench._stages.stage import Draw, Result

# Prime, so that no stride or wrapped offset lands on the same value again.
_POOL_SIZE = 1_048_573
_STARTS = {"q": 0, "k": _POOL_SIZE // 2, "v": _POOL_SIZE // 4}
_DRAW_STEP = 400_009
_SCALES = {
    "tiny": {"float16": 2.0**-16, "bfloat16": 2.0**-110, "float32": 2.0**-110, "float64": 2.0**-1000},
    "huge": {"float16": 2.0**12, "bfloat16": 2.0**120, "float32": 2.0**120, "float64": 2.0**1000},
}


@cache
def normal_values() -> NDArray[np.float64]:
    return np.tile(np.random.RandomState(0).standard_normal(_POOL_SIZE), 3)


@lru_cache(maxsize=8)
def _normal_pool(device: Device, dtype: torch.dtype) -> torch.Tensor:
    """Repeated, so that any piece is one slice of it."""
    if dtype != torch.float64:
        return _normal_pool(device, torch.float64).to(dtype)
    pool, more = torch.from_numpy(normal_values()).to(device.tensors), device.piece_elements // _POOL_SIZE
    return pool[:_POOL_SIZE].repeat(3 + more) if more else pool


@lru_cache(maxsize=8)
def _seed(case: Case) -> int:
    return int(digest(case), 16)


class Activations:
    def __init__(self, case: Case, device: Device, rotation: Rotation, draw: Draw) -> None:
        self._case, self._device, self._rotation = case, device, rotation
        self._dtype, self._seed = getattr(torch, case.dtype), _seed(case) + draw.data * _DRAW_STEP
        self._forward_seed = _seed(case) + draw.forward * _DRAW_STEP + _POOL_SIZE // 8
        self._heads = {"q": case.heads, "k": case.k_heads}
        self.scale = _SCALES.get(case.data, {}).get(case.dtype, 1.0)
        self._v_width = max(spec.v_width(case) for spec in stages_of(case))

    def results(self) -> Iterator[Result]:
        case = self._case
        for name, heads in self._heads.items():
            holder = name if case.inplace else f"{name}_out"
            label = f"the gradient of {name}" if case.backward else name
            yield Result(name, holder, (case.batch, case.seq, heads, case.head_dim), label, returned=True)
        if self._v_width:
            yield Result("v", "v", (case.batch, case.seq, case.k_heads, self._v_width))

    def operands(self) -> Iterator[Operand]:
        case, expanded = self._case, self._case.layout == "expanded"
        width = case.rotary_dim if case.inplace else case.head_dim
        moved = {name: case.batch * case.seq * heads * width for name, heads in self._heads.items()}
        placed = place(case, case.layout)
        for name, (buffer, view) in placed.items():
            if case.inplace:
                role, touched = Role.BOTH, 2 * moved[name]
            else:
                role, touched = Role.READ, moved[name] // (max(case.seq, 1) if expanded else 1)
            yield Operand(name, role, self._dtype, view, self._values, partial(int, touched), buffer)
        if case.packed_v or self._v_width:
            yield self._v(*placed["k"])
        if case.backward:
            yield from self._forward_inputs()
        if case.inplace:
            return
        layout = case.layout if case.out_layout == "same" and not expanded else "contiguous"
        for name, (buffer, view) in place(case, layout).items():
            written, label = partial(int, moved[name]), f"the output for {name}"
            yield Operand(
                f"{name}_out", Role.WRITTEN, self._dtype, view, None, written, f"{buffer}_out", label
            )

    def _forward_inputs(self) -> Iterator[Operand]:
        """q and k are then gradients. A stage that reads these says how much of them is needed."""
        case = self._case
        layout = "contiguous" if case.layout == "expanded" or is_sparse(case) else case.layout
        for name, (buffer, view) in place(case, layout).items():
            values = partial(self._normal, self._forward_seed + _STARTS[name], view.shape)
            operand = Operand(f"{name}_input", Role.READ, self._dtype, view, values, None, f"{buffer}_input")
            yield replace(operand, label=f"the forward pass's {name}", follows="forward", like_q=True)

    def _normal(self, seed: int, whole: tuple[int, ...], piece: Piece) -> torch.Tensor:
        (_, seq, heads, width), (row, token, head) = whole, (part.start for part in piece.index)
        shape = (*(part.stop - part.start for part in piece.index), width)
        start = (((row * seq + token) * heads + head) * width + seed) % _POOL_SIZE
        return _normal_pool(self._device, self._dtype)[start : start + math.prod(shape)].view(shape)

    def _v(self, buffer: str, k: Placement) -> Operand:
        """Behind k in a packed buffer, or else laid out like k."""
        case, width = self._case, self._v_width or self._case.head_dim
        if buffer == "qkv" and width == case.head_dim:
            view = k._replace(offset=k.offset + case.k_heads * case.head_dim)
        else:
            layout = MIXED_LAYOUTS.get(case.layout, [case.layout])[-1]
            view, buffer = laid_out((case.batch, case.seq, case.k_heads, width), layout), ""
        read = partial(math.prod, view.shape) if self._v_width else None
        return Operand("v", Role.READ, self._dtype, view, self._values, read, buffer, like_q=True)

    def _values(self, piece: Piece) -> torch.Tensor:
        case, rotation, heads = self._case, self._rotation, self._heads.get(piece.tensor, self._case.k_heads)
        seed = self._seed + _STARTS[piece.tensor]
        width = self._v_width if piece.tensor == "v" and self._v_width else case.head_dim
        if case.data == "normal" and case.layout != "expanded":
            return self._normal(seed, (case.batch, case.seq, heads, width), piece)
        b, s, h = (torch.arange(part.start, part.stop, device=rotation.device) for part in piece.index)
        if case.layout == "expanded":
            s = torch.zeros_like(s)
        vector = (b[:, None, None] * case.seq + s[:, None]) * heads + h
        channels = torch.arange(width, device=rotation.device)
        index = (vector[..., None] * width + seed + channels) % _POOL_SIZE
        x = _normal_pool(self._device, torch.float64)[index]
        if case.data == "asymmetric":
            x = x.abs() * 2.0 ** (index % 13 - 8)
        elif case.data in _SCALES:
            # m·(|u| + |v|) must stay finite.
            x = x.clamp(-4, 4) * (self.scale / max(1.0, rotation.magnitude))
        elif case.data == "nonfinite":
            # Autograd adds zeros to the gradient of a slice, which rightly turns -0 into 0.
            zero = 0.0 if case.backward else -0.0
            for remainder, special in enumerate((torch.nan, torch.inf, -torch.inf, zero)):
                x[index % 47 == 11 * remainder] = special
        elif case.data == "cancelling" and case.layout != "expanded" and piece.tensor != "v":
            (first, second), factors = rotation.reads, rotation.factors(piece)
            size = x[..., first] * 16
            x[..., first], x[..., second] = size * factors.sin, size * factors.cos
        return x.to(self._dtype)
