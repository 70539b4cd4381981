"""Frequencies in the form from which a kernel makes exact angles without float64."""

from fractions import Fraction

import torch

# 2^64 / 2π, from π as the sum of two doubles, which is good to 107 bits.
_UNITS_PER_RADIAN = 2**63 / (Fraction(3.141592653589793) + Fraction(1.2246467991473532e-16))


def pack_frequencies(inv_freq: torch.Tensor) -> torch.Tensor:
    """int64 [2, pairs] on the same device. Make it once for a model, from float64 frequencies.

    Row 0 is each frequency as a 64-bit fraction of a turn. Its wrapping product with a position is the
    phase, exact at any position. Row 1 holds the bits of what that fraction leaves out, for float64.
    """
    if inv_freq.dim() != 1 or not inv_freq.is_floating_point() or not inv_freq.isfinite().all():
        raise ValueError("inv_freq must be a 1-D tensor of finite floats, one for each pair")
    units = [Fraction(omega) * _UNITS_PER_RADIAN for omega in inv_freq.double().tolist()]
    turns = torch.tensor([(round(exact) + 2**63) % 2**64 - 2**63 for exact in units], dtype=torch.int64)
    rests = torch.tensor([float(exact - round(exact)) for exact in units], dtype=torch.float64)
    return torch.stack([turns, rests.view(torch.int64)]).to(inv_freq.device)
