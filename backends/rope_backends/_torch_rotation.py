"""The rotation in plain eager PyTorch."""

import math

import torch

from rope_backends._operands import Operands, split_pairs


def rotate_eagerly(o: Operands) -> None:
    wide = torch.float64 if o.q.dtype == torch.float64 else torch.float32
    cos, sin = (table.to(wide) for table in factors_of(o))
    second_cos = cos if o.second_cos is None else o.second_cos.to(wide)
    second_sin = sin if o.second_sin is None else o.second_sin.to(wide)
    if o.conjugate:
        sin, second_sin = -sin, -second_sin
    start, stop = o.rotary_start, o.rotary_start + 2 * cos.shape[-1]
    for x, out in ((o.q, o.q_out), (o.k, o.k_out)):
        if not x.numel():
            continue
        u, v = (part.to(wide) for part in split_pairs(x[..., start:stop], o.read_adjacent))
        results = u * cos - v * sin, u * second_sin + v * second_cos
        for target, result in zip(split_pairs(out[..., start:stop], o.write_adjacent), results, strict=True):
            target.copy_(result)
        if out is not x:
            out[..., :start], out[..., stop:] = x[..., :start], x[..., stop:]


def factors_of(o: Operands) -> tuple[torch.Tensor, torch.Tensor]:
    """cos and sin, broadcastable to [batch, seq, heads, pairs]."""
    if o.positions is None:
        positions = torch.arange(o.q.shape[1], device=o.q.device)[None, :, None, None]
    else:
        positions = o.positions.movedim(0, -1)[:, :, None]
        positions = positions if o.pair_axis is None else positions[..., o.pair_axis]
    if o.frequencies is not None:
        phase = (positions * o.frequencies[0]).double() + positions * o.frequencies[1].view(torch.float64)
        angles = phase * (math.pi / 2**63)
        return angles.cos() * o.magnitude, angles.sin() * o.magnitude
    assert o.cos is not None and o.sin is not None
    if o.positions is None:
        return o.cos, o.sin
    if o.pair_axis is None:
        return o.cos[positions[..., 0]], o.sin[positions[..., 0]]
    columns = torch.arange(o.cos.shape[1], device=o.q.device)
    return o.cos[positions, columns], o.sin[positions, columns]
