"""A subject that returns only cos and sin: its tables, applied exactly to the case's q and k."""

from collections.abc import Callable, Sequence
from typing import TypeGuard

import torch

from rope_bench._bindings.job import Rig
from rope_bench._bindings.parameters import PLACES
from rope_bench._bindings.signature import Signature
from rope_bench._errors import WrongShape
from rope_reference._pairs import Factors, Pairing, pair_channels


def applied(
    signature: Signature, as_tensor: Callable[[object], object], any_layout: bool, rig: Rig, results: object
) -> list[torch.Tensor]:
    """With `any_layout`, a full table's order of columns says nothing about which channels are paired."""
    case = rig.operation.case
    # From a subject that takes x, one real tensor is x rotated.
    if "x" not in signature.names and _is_real(table := as_tensor(results)):
        results, as_tensor = _unpacked(table, case.rotary_dim), lambda each: each
    cos, sin = (_by_token(table, rig, signature) for table in _cos_and_sin(results, as_tensor))
    width, layout = cos.shape[-1], _layout(cos, sin, case.output_pairing)
    # Part of a head's full table may be as wide as the whole head's table of pairs.
    full = 2 * width != case.rotary_dim and (layout or (width == case.rotary_dim != case.head_dim // 2))
    pairs, pairings = width // 2 if full else width, (case.pairing, case.output_pairing)
    if case.rotary_start + 2 * pairs > case.head_dim:
        raise WrongShape(f"returned tables of {width} columns, for {case.rotary_dim} channels that rotate")
    factors = Factors(cos, sin, cos, sin)
    if full:
        first, second = pair_channels(layout or case.output_pairing, 0, pairs)
        factors = Factors(cos[..., first], sin[..., first], cos[..., second], sin[..., second])
        if layout and layout != case.output_pairing and not any_layout:
            pairings = (
                layout,
                layout,
            )  # it is right for that pairing, so that is what a diagnosis should see
    factors = factors.conjugated() if case.conjugate else factors
    reads, writes = (pair_channels(pairing, case.rotary_start, pairs) for pairing in pairings)

    def rotated(x: torch.Tensor) -> torch.Tensor:
        result = x.clone()
        result[..., writes[0]], result[..., writes[1]] = factors.turn(
            *(x[..., part].double() for part in reads)
        )
        return result

    return [rotated(x.detach()) for x in rig.inputs.values()]


def _is_real(table: object) -> TypeGuard[torch.Tensor]:
    return isinstance(table, torch.Tensor) and table.is_floating_point() and table.dim() > 1


def _unpacked(table: torch.Tensor, width: int) -> Sequence[torch.Tensor]:
    """It holds cos and sin, stacked or side by side, if their lengths are all equal. Otherwise angles."""
    table, splits = table.double(), []
    if table.dim() > 2 and table.shape[-2:] == (width // 2, 2):
        splits.append(table.unbind(-1))
    if table.shape[-1] == width > 2:
        splits.append(table.chunk(2, -1))
    for cos, sin in splits:
        lengths = torch.hypot(cos, sin)
        if lengths.max() < 1.05 * lengths.min():
            return cos, sin
    return table.cos(), table.sin()


def _cos_and_sin(results: object, as_tensor: Callable[[object], object]) -> list[torch.Tensor]:
    if isinstance(results, tuple | list):
        tables = [table for table in map(as_tensor, results) if isinstance(table, torch.Tensor)]
        if len(results) == len(tables) == 2 and tables[0].shape == tables[1].shape and tables[0].dim():
            return tables
    elif isinstance(table := as_tensor(results), torch.Tensor) and table.is_complex() and table.dim():
        return [table.real, table.imag]
    raise WrongShape(f"returned a {type(results).__name__}, not cos and sin of one shape, or a complex table")


def _by_token(table: torch.Tensor, rig: Rig, signature: Signature) -> torch.Tensor:
    """float64 [batch or 1, seq, 1, columns]. Its axes of length 1 may stand anywhere."""
    case, device = rig.operation.case, rig.inputs["q"].device
    rows, positions = (
        table.detach().flatten(0, -2) if table.dim() > 1 else table[None],
        rig.operation.rotation.positions,
    )
    one_list = len(rows) in (1, *table.shape[:-1])
    if one_list and not signature.names & PLACES and len(rows) > positions.max():
        rows = rows[positions[0].flatten().to(rows.device)]  # row p is position p's
    elif len(rows) not in (case.seq, case.batch * case.seq):
        raise WrongShape(f"returned tables of shape {list(table.shape)} for {case.batch} × {case.seq} tokens")
    return rows.to(device, torch.float64).view(-1, case.seq, 1, rows.shape[-1])


def _layout(cos: torch.Tensor, sin: torch.Tensor, likeliest: Pairing) -> Pairing | None:
    """The pairing whose two channels have the same columns, if there is one."""
    pairs, odd = divmod(cos.shape[-1], 2)
    layouts: tuple[Pairing, ...] = () if odd else (likeliest, "half", "adjacent")
    for layout in layouts:
        first, second = pair_channels(layout, 0, pairs)
        if all(torch.allclose(t[..., first], t[..., second], 1e-6, 1e-6, equal_nan=True) for t in (cos, sin)):
            return layout
    return None
