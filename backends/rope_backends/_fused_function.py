"""`rotate_fused_` and `rotate_fused`, the same two functions over either kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from rope_backends._arguments import adjacency, check_constant_tables
from rope_backends._fused_operators import Kernels, differentiable_operator, in_place_operator

_BY_TOKEN, _MULTIPLIES = {"head": False, "token": True}, {"divide": False, "multiply": True}


class FusedFunctions:
    def __init__(self, name: str, kernels: Callable[[], Kernels]) -> None:
        """`kernels` is first called when one of them is needed."""
        self._kernels = kernels
        self._in_place = in_place_operator(name, kernels)
        self._differentiable = differentiable_operator(name, kernels)

    def rotate_fused_(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        frequencies: Tensor | None = None,
        pair_axis: Tensor | None = None,
        magnitude: float = 1.0,
        pairing: str = "half",
        output_pairing: str | None = None,
        rotary_start: int = 0,
        conjugate: bool = False,
        eps: float | None = None,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        norm: str = "head",
        norm_offset: float = 0.0,
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        scale: str = "divide",
        v: Tensor | None = None,
        k_cache: Tensor | None = None,
        v_cache: Tensor | None = None,
        slots: Tensor | None = None,
        q_out: Tensor | None = None,
        k_out: Tensor | None = None,
    ) -> None:
        """Norm, rotate, quantise and store in one launch. Each stage runs if its arguments are given.

        q's result goes to `q_out`, and k's to `k_cache` or `k_out`; without those, into q and k themselves.
        """
        if norm not in _BY_TOKEN or scale not in _MULTIPLIES:
            raise ValueError("norm must be 'head' or 'token', and scale 'divide' or 'multiply'")
        if (k_cache is None) != (slots is None) or (k_cache is not None and k_out is not None):
            raise ValueError("a store takes k_cache and slots, and no k_out")
        if (v is None) != (v_cache is None) or (v_scale is not None if v is None else slots is None):
            raise ValueError("v goes with v_cache and k_cache, and v_scale with v")
        if (norm, norm_offset) != ("head", 0) if eps is None else not eps >= 0:
            raise ValueError("a norm takes eps, which must be 0 or more")
        if torch.is_grad_enabled() and any(
            getattr(x, "requires_grad", False) for x in (q, k, v, q_weight, k_weight)
        ):
            raise ValueError("rotate_fused_ has no gradient: use rotate_fused, or torch.no_grad()")
        q_out = q if q_out is None else q_out
        k_out = k_cache if k_cache is not None else k if k_out is None else k_out
        rest = (
            q_out, k_out, cos, sin, None, None, positions, frequencies, pair_axis,
            magnitude, *adjacency(pairing, output_pairing), rotary_start, conjugate,
            v, v_cache, slots, q_weight, k_weight, q_scale, k_scale, v_scale,
            eps, norm_offset, _BY_TOKEN[norm], _MULTIPLIES[scale],
        )  # fmt: skip
        if torch.compiler.is_compiling():
            self._in_place(None if q_out is q else q, None if k_out is k else k, *rest)
        else:
            self._kernels().launch(q, k, *rest)

    def rotate_fused(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        *,
        eps: float,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        norm: str = "head",
        norm_offset: float = 0.0,
        positions: Tensor | None = None,
        frequencies: Tensor | None = None,
        pair_axis: Tensor | None = None,
        magnitude: float = 1.0,
        pairing: str = "half",
        output_pairing: str | None = None,
        rotary_start: int = 0,
        conjugate: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return q and k normed and rotated. It is differentiable in q, k and the weights."""
        if norm not in _BY_TOKEN:
            raise ValueError("norm must be 'head' or 'token'")
        if eps is None or not eps >= 0:
            raise ValueError("a norm takes eps, which must be 0 or more")
        check_constant_tables(cos, sin)
        results: tuple[Tensor, Tensor] = self._differentiable(
            q, k, q_weight, k_weight, cos, sin, positions, frequencies, pair_axis,
            magnitude, *adjacency(pairing, output_pairing), rotary_start, conjugate,
            eps, norm_offset, _BY_TOKEN[norm],
        )  # fmt: skip
        return results
