"""`rotate_` and `rotate`, the same two functions over either kernel."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from rope_backends._arguments import adjacency, check_constant_tables, check_operands
from rope_backends._operands import Operands

_Result = TypeVar("_Result", covariant=True)


class Rotation(Protocol[_Result]):
    def __call__(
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
    ) -> _Result: ...


def public_functions(
    name: str, load: Callable[[], Callable[..., None]]
) -> tuple[Rotation[None], Rotation[tuple[Tensor, Tensor]]]:
    """`load` is called on first use. Its result takes the fields of Operands, and checks them."""

    launch: Callable[..., None]

    def first_launch(*operands: Any) -> None:
        nonlocal launch
        launch = load()
        launch(*operands)

    launch = first_launch
    operator = _differentiable_operator(name, lambda *operands: launch(*operands))

    def rotate_(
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
    ) -> None:
        """Rotate q and k, both [batch, seq, heads, head_dim], in place, with the least host time."""
        read, written = adjacency(pairing, output_pairing)
        launch(
            q, k, q, k, cos, sin, None, None, positions, frequencies, pair_axis,
            magnitude, read, written, rotary_start, conjugate,
        )  # fmt: skip

    def rotate(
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
    ) -> tuple[Tensor, Tensor]:
        """Return q and k rotated. It is differentiable in q and k, and works under torch.compile."""
        adjacent = adjacency(pairing, output_pairing)
        check_constant_tables(cos, sin)
        results: tuple[Tensor, Tensor] = operator(
            q, k, cos, sin, positions, frequencies, pair_axis, magnitude, *adjacent, rotary_start, conjugate
        )
        return results

    return rotate_, rotate


def _differentiable_operator(name: str, launch: Callable[..., None]) -> Any:
    def out_of_place(run: Callable[..., None]) -> Callable[..., tuple[Tensor, Tensor]]:
        def rotated(
            q: Tensor, k: Tensor, cos: Tensor | None, sin: Tensor | None, *rest: Any
        ) -> tuple[Tensor, Tensor]:
            outputs = torch.empty_like(q), torch.empty_like(k)
            run(q, k, *outputs, cos, sin, None, None, *rest)
            return outputs

        return rotated

    schema = (
        "(Tensor q, Tensor k, Tensor? cos, Tensor? sin, Tensor? positions, Tensor? frequencies, "
        "Tensor? pair_axis, float magnitude, bool read_adjacent, bool write_adjacent, SymInt rotary_start, "
        "bool conjugate) -> (Tensor, Tensor)"
    )
    operator = torch.library.custom_op(
        f"rope_backends::{name}_rotate", out_of_place(launch), mutates_args=(), schema=schema
    )
    operator.register_fake(out_of_place(lambda *operands: check_operands(Operands(*operands))))

    def remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.save_for_backward(*inputs[2:7])
        ctx.settings = inputs[7:]

    def transposed(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
        magnitude, read, written, start, conjugate = ctx.settings
        gradients = operator(
            q_grad, k_grad, *ctx.saved_tensors, magnitude, written, read, start, not conjugate
        )
        return *gradients, *[None] * 10

    operator.register_autograd(transposed, setup_context=remember)
    return operator
