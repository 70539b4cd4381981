"""`rotate_fused_`, the same function over either kernel."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from rope_backends._arguments import adjacency, check_operands
from rope_backends._chain_arguments import check_chain
from rope_backends._operands import Chain, Operands

_BY_TOKEN, _MULTIPLIES = {"head": False, "token": True}, {"divide": False, "multiply": True}
# q and k are None where they are their own outputs, as an operator may not read what it also writes.
_SCHEMA = (
    "(Tensor? q, Tensor? k, Tensor(a!) q_out, Tensor(b!) k_out, Tensor? cos, Tensor? sin, "
    "Tensor? second_cos, Tensor? second_sin, Tensor? positions, Tensor? frequencies, Tensor? pair_axis, "
    "float magnitude, bool read_adjacent, bool write_adjacent, SymInt rotary_start, bool conjugate, "
    "Tensor? v, Tensor(c!)? v_out, Tensor? slots, Tensor? q_weight, Tensor? k_weight, Tensor? q_scale, "
    "Tensor? k_scale, Tensor? v_scale, float? eps, float norm_offset, bool by_token, bool multiplies) -> ()"
)


class FusedRotation(Protocol):
    def __call__(
        self, q: Tensor, k: Tensor, cos: Tensor | None = None, sin: Tensor | None = None, **options: Any
    ) -> None: ...


def fused_function(name: str, load: Callable[[], Callable[..., None]]) -> FusedRotation:
    """`load` gives what takes the fields of Operands and of Chain, and checks them."""
    operator = _operator(name, lambda *fields: load()(*fields))

    def rotate_fused_(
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
            raise ValueError("rotate_fused_ has no gradient: call it under torch.no_grad()")
        q_out = q if q_out is None else q_out
        k_out = k_cache if k_cache is not None else k if k_out is None else k_out
        rest = (
            q_out, k_out, cos, sin, None, None, positions, frequencies, pair_axis,
            magnitude, *adjacency(pairing, output_pairing), rotary_start, conjugate,
            v, v_cache, slots, q_weight, k_weight, q_scale, k_scale, v_scale,
            eps, norm_offset, _BY_TOKEN[norm], _MULTIPLIES[scale],
        )  # fmt: skip
        if torch.compiler.is_compiling():
            operator(None if q_out is q else q, None if k_out is k else k, *rest)
        else:
            load()(q, k, *rest)

    return rotate_fused_  # type: ignore[return-value]


def _operator(name: str, launch: Callable[..., None]) -> Any:
    def with_inputs(run: Callable[..., None]) -> Callable[..., None]:
        def fused(q: Tensor | None, k: Tensor | None, q_out: Tensor, k_out: Tensor, *rest: Any) -> None:
            run(q_out if q is None else q, k_out if k is None else k, q_out, k_out, *rest)

        return fused

    def check(*fields: Any) -> None:
        check_operands(o := Operands(*fields[: len(Operands._fields)]))
        check_chain(o, Chain(*fields[len(o) :]))

    operator = torch.library.custom_op(
        f"rope_backends::{name}_rotate_fused_",
        with_inputs(launch),
        mutates_args=("q_out", "k_out", "v_out"),
        schema=_SCHEMA,
    )
    operator.register_fake(with_inputs(check))
    return operator
