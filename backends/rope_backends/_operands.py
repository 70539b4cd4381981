"""A call, in the one form that all four of our kernels take."""

from typing import NamedTuple

import torch


class Operands(NamedTuple):
    """Tables are [rows, pairs]; or, without `positions`, broadcast to [batch, seq, heads, pairs]."""

    q: torch.Tensor
    k: torch.Tensor
    q_out: torch.Tensor
    k_out: torch.Tensor
    cos: torch.Tensor | None
    sin: torch.Tensor | None
    second_cos: torch.Tensor | None  # for a pair's second output, if it has factors of its own
    second_sin: torch.Tensor | None
    positions: torch.Tensor | None  # [axes, batch, seq]
    frequencies: torch.Tensor | None  # from `pack_frequencies`, in place of tables
    pair_axis: torch.Tensor | None
    magnitude: float
    read_adjacent: bool
    write_adjacent: bool
    rotary_start: int
    conjugate: bool


class Chain(NamedTuple):
    """The other stages of a fused call. With `slots`, `k_out` and `v_out` are caches."""

    v: torch.Tensor | None = None
    v_out: torch.Tensor | None = None
    slots: torch.Tensor | None = None
    q_weight: torch.Tensor | None = None
    k_weight: torch.Tensor | None = None
    q_scale: torch.Tensor | None = None
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None
    eps: float | None = None  # None: there is no norm
    norm_offset: float = 0.0
    by_token: bool = False
    multiplies: bool = False


class Backward(NamedTuple):
    """The backward pass of a norm and rotation.

    It goes with the forward pass's Operands, whose `q_out` and `k_out` now take the gradients of q and k.
    """

    q_gradient: torch.Tensor  # of the forward pass's results
    k_gradient: torch.Tensor
    q_weight: torch.Tensor | None
    k_weight: torch.Tensor | None
    dq_weight: torch.Tensor | None  # these two take the weights' gradients, if those are wanted
    dk_weight: torch.Tensor | None
    eps: float
    norm_offset: float
    by_token: bool

    def forward_chain(self) -> Chain:
        norm = {name: getattr(self, name) for name in self._fields if name in Chain._fields}
        return Chain(**norm)


# The tensors come first in each.
OPERAND_TENSORS = Operands._fields.index("magnitude")
CHAIN_TENSORS, BACKWARD_TENSORS = Chain._fields.index("eps"), Backward._fields.index("eps")


class Part(NamedTuple):
    """q, k or v, on its way through a chain."""

    x: torch.Tensor
    out: torch.Tensor
    weight: torch.Tensor | None
    scale: torch.Tensor | None
    stored: bool
    rotates: bool = True  # and is normed, if the chain has a norm


def parts_of(o: Operands, c: Chain) -> list[Part]:
    q = Part(o.q, o.q_out, c.q_weight, c.q_scale, stored=False)
    k = Part(o.k, o.k_out, c.k_weight, c.k_scale, stored=c.slots is not None)
    if c.v is None or c.v_out is None:
        return [q, k]
    return [q, k, Part(c.v, c.v_out, None, c.v_scale, stored=True, rotates=False)]


def split_pairs(span: torch.Tensor, adjacent: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of each pair's first and second channel."""
    pairs = span.shape[-1] // 2
    return (span[..., 0::2], span[..., 1::2]) if adjacent else (span[..., :pairs], span[..., pairs:])
