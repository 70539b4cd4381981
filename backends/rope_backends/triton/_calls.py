"""The arguments that all of the Triton kernels take."""

from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

from rope_backends._operands import Operands

# A kernel, its grid, and its arguments by name.
KernelCall: TypeAlias = tuple[Any, tuple[int, int, int], dict[str, Any]]
INTERPRETED_TILE = 2**16  # a program costs the interpreter the same at any size
_HOPPER = 90


def rotation_arguments(o: Operands, interpreted: bool) -> dict[str, Any]:
    target = None if interpreted else triton.runtime.driver.active.get_current_target()
    capability = target.arch if target and target.backend == "cuda" else 0
    positions = o.positions
    strides = [0, 0, 0]
    if positions is not None:
        strides = [
            0,
            *(step * (size > 1) for size, step in zip(positions.shape, positions.stride(), strict=True)),
        ][-3:]
    return {
        "cos": o.cos,
        "sin": o.sin,
        "rows": o.cos.shape[0] if o.cos is not None and o.cos.dim() == 2 else o.q.shape[1],
        "positions": positions,
        **dict(zip(("position_axis", "position_b", "position_s"), strides, strict=True)),
        "axes": positions.shape[0] if positions is not None and positions.dim() == 3 else 1,
        "frequencies": o.frequencies,
        "pair_axis": o.pair_axis,
        "magnitude": float(o.magnitude),
        "conjugate": int(o.conjugate),
        "tokens": o.q.shape[0] * o.q.shape[1],
        "seq": o.q.shape[1],
        "REAL": tl.float64 if o.q.dtype == torch.float64 else tl.float32,
        "FAST_SINE": capability > 0 and o.frequencies is not None and o.q.element_size() == 2,
        "EARLY": capability >= _HOPPER,
        "enable_fp_fusion": True,  # Triton's default depends on its version
        **({"launch_pdl": True} if capability >= _HOPPER else {}),
    }


def named(name: str, axes: str, strides: tuple[int, ...], unit: int = 1) -> dict[str, int]:
    return {f"{name}_{axis}": stride // unit for axis, stride in zip(axes, strides, strict=False)}


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def inverse(divisor: int) -> int:
    """For the kernels' `divided`."""
    divisor = max(divisor, 1)
    shift = 31 + (divisor - 1).bit_length()
    return shift << 32 | -(-(1 << shift) // divisor)
