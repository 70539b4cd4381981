"""The fused kernels as torch's custom operators, which autograd and torch.compile can see."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from rope_backends._arguments import check_operands
from rope_backends._chain_arguments import check_chain
from rope_backends._operands import Backward, Chain, Operands

# q and k are None where they are their own outputs, as an operator may not read what it also writes.
_IN_PLACE = (
    "(Tensor? q, Tensor? k, Tensor(a!) q_out, Tensor(b!) k_out, Tensor? cos, Tensor? sin, "
    "Tensor? second_cos, Tensor? second_sin, Tensor? positions, Tensor? frequencies, Tensor? pair_axis, "
    "float magnitude, bool read_adjacent, bool write_adjacent, SymInt rotary_start, bool conjugate, "
    "Tensor? v, Tensor(c!)? v_out, Tensor? slots, Tensor? q_weight, Tensor? k_weight, Tensor? q_scale, "
    "Tensor? k_scale, Tensor? v_scale, float? eps, float norm_offset, bool by_token, bool multiplies) -> ()"
)
_INPUTS = (
    "Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor? cos, Tensor? sin, Tensor? positions, "
    "Tensor? frequencies, Tensor? pair_axis, float magnitude, bool read_adjacent, bool write_adjacent, "
    "SymInt rotary_start, bool conjugate, float eps, float norm_offset, bool by_token"
)
_INPUT_TENSORS = _INPUTS.count("Tensor")
_FORWARD = f"({_INPUTS}) -> (Tensor, Tensor)"
_BACKWARD = f"(Tensor q_gradient, Tensor k_gradient, bool of_weights, {_INPUTS}) -> Tensor[]"


class Kernels(Protocol):
    """Each checks its arguments, and writes into the tensors that it is given."""

    def launch(self, *fields: Any) -> None:
        """Takes the fields of Operands, and may take those of Chain."""

    def launch_backward(self, *fields: Any) -> None:
        """Takes the fields of Operands, and those of Backward."""


def in_place_operator(name: str, kernels: Callable[[], Kernels]) -> Any:
    def with_inputs(run: Callable[..., None]) -> Callable[..., None]:
        def fused(q: Tensor | None, k: Tensor | None, q_out: Tensor, k_out: Tensor, *rest: Any) -> None:
            run(q_out if q is None else q, k_out if k is None else k, q_out, k_out, *rest)

        return fused

    operator = torch.library.custom_op(
        f"rope_backends::{name}_rotate_fused_",
        with_inputs(lambda *fields: kernels().launch(*fields)),
        mutates_args=("q_out", "k_out", "v_out"),
        schema=_IN_PLACE,
    )
    operator.register_fake(with_inputs(_check))
    return operator


def differentiable_operator(name: str, kernels: Callable[[], Kernels]) -> Any:
    name = f"rope_backends::{name}_rotate_fused"
    forward = torch.library.custom_op(
        name, _forward(lambda *fields: kernels().launch(*fields)), mutates_args=(), schema=_FORWARD
    )
    forward.register_fake(_forward(_check))
    backward = torch.library.custom_op(
        f"{name}_backward",
        _backward(lambda *fields: kernels().launch_backward(*fields)),
        mutates_args=(),
        schema=_BACKWARD,
    )
    backward.register_fake(_backward(lambda *fields: None))

    def remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.save_for_backward(*inputs[:_INPUT_TENSORS])
        ctx.settings = inputs[_INPUT_TENSORS:]

    def gradients(ctx: Any, q_gradient: Tensor, k_gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, of_weights = (*ctx.saved_tensors, *ctx.settings), any(ctx.needs_input_grad[2:4])
        found = backward(q_gradient, k_gradient, of_weights, *inputs)
        return *found, *[None] * (len(inputs) - len(found))

    forward.register_autograd(gradients, setup_context=remember)
    return forward


def _check(*fields: Any) -> None:
    check_operands(o := Operands(*fields[: len(Operands._fields)]))
    check_chain(o, Chain(*fields[len(o) :]))


def _call(*inputs: Any) -> tuple[Operands, Chain]:
    """From the differentiable operator's inputs, with new tensors for the results."""
    q, k, q_weight, k_weight, cos, sin, *rotation, eps, norm_offset, by_token = inputs
    operands = Operands(q, k, torch.empty_like(q), torch.empty_like(k), cos, sin, None, None, *rotation)
    chain = Chain(q_weight=q_weight, k_weight=k_weight, eps=eps, norm_offset=norm_offset, by_token=by_token)
    return operands, chain


def _forward(run: Callable[..., None]) -> Callable[..., tuple[Tensor, Tensor]]:
    def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
        o, c = _call(*inputs)
        run(*o, *c)
        return o.q_out, o.k_out

    return forward


def _backward(run: Callable[..., None]) -> Callable[..., list[Tensor]]:
    def backward(q_gradient: Tensor, k_gradient: Tensor, of_weights: bool, *inputs: Any) -> list[Tensor]:
        o, c = _call(*inputs)
        assert c.eps is not None
        weights = c.q_weight, c.k_weight
        dq_weight, dk_weight = (
            torch.empty_like(x) if of_weights and x is not None else None for x in weights
        )
        given = q_gradient, k_gradient, c.q_weight, c.k_weight
        run(*o, *Backward(*given, dq_weight, dk_weight, c.eps, c.norm_offset, c.by_token))
        return [x for x in (o.q_out, o.k_out, dq_weight, dk_weight) if x is not None]

    return backward
