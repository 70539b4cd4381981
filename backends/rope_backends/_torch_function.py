"""`rotate` and `rotate_fused` in plain differentiable torch, for devices that have no kernel of ours."""

import torch
from torch import Tensor

from rope_backends._arguments import adjacency, check_constant_tables, check_operands
from rope_backends._chain_arguments import check_chain
from rope_backends._operands import Chain, Operands, split_pairs
from rope_backends._torch_rotation import factors_of


def rotate_in_torch(
    q: Tensor,
    k: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    eps: float | None = None,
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
    """With `eps`, it norms first. Like the kernels, it computes in float32 at least, rounds once, and
    gives each result the strides of its input.
    """
    o = Operands(
        q, k, q, k, cos, sin, None, None, positions, frequencies, pair_axis,
        magnitude, *adjacency(pairing, output_pairing), rotary_start, conjugate,
    )  # fmt: skip
    check_operands(o)
    check_constant_tables(cos, sin)
    if norm not in ("head", "token"):
        raise ValueError("norm must be 'head' or 'token'")
    c = Chain(
        q_weight=q_weight, k_weight=k_weight, eps=eps, norm_offset=norm_offset, by_token=norm == "token"
    )
    check_chain(o, c)
    wide = torch.promote_types(q.dtype, torch.float32)
    cos, sin = (table.to(wide) for table in factors_of(_looked_up(o)))
    q_out, k_out = (
        torch.empty_like(x).copy_(_turned(_normed(x.to(wide), weight, c), cos, -sin if conjugate else sin, o))
        for x, weight in ((q, q_weight), (k, k_weight))
    )
    return q_out, k_out


def _turned(x: Tensor, cos: Tensor, sin: Tensor, o: Operands) -> Tensor:
    if not x.shape[2]:  # a k with no heads need not fit the tables
        return x.clone()
    start, stop = o.rotary_start, o.rotary_start + 2 * cos.shape[-1]
    u, v = split_pairs(x[..., start:stop], o.read_adjacent)
    span = [u * cos - v * sin, u * sin + v * cos]
    if o.write_adjacent:
        span = [torch.stack(span, dim=-1).flatten(-2)]
    return torch.cat([x[..., :start], *span, x[..., stop:]], dim=-1)


def _normed(x: Tensor, weight: Tensor | None, c: Chain) -> Tensor:
    if c.eps is None:
        return x
    x = x * torch.rsqrt(x.square().mean((2, 3) if c.by_token else 3, keepdim=True) + c.eps)
    if weight is None:
        return x
    return x * (weight.view(x.shape[2:] if c.by_token else -1).to(x.dtype) + c.norm_offset)


def _looked_up(o: Operands) -> Operands:
    """With any tables as 4-D ones. As in the kernels, a position outside a table gives NaN."""
    if o.positions is not None and o.positions.dim() == 2:
        o = o._replace(positions=o.positions[None])
    if o.cos is None or o.sin is None or o.cos.dim() == 4:
        return o
    if o.positions is None:
        return o._replace(cos=o.cos[None, : o.q.shape[1], None], sin=o.sin[None, : o.q.shape[1], None])
    rows = o.positions.movedim(0, -1)[:, :, None]
    rows = rows if o.pair_axis is None else rows[..., o.pair_axis]
    inside, columns = (rows >= 0) & (rows < len(o.cos)), torch.arange(o.cos.shape[1], device=rows.device)
    cos, sin = (table[rows * inside, columns].where(inside, torch.nan) for table in (o.cos, o.sin))
    return o._replace(cos=cos, sin=sin, positions=None, pair_axis=None)
