"""Results that are nearly right, or wrong on unusual values alone."""

from dataclasses import replace

import torch

from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.rotation.probes.pairs import Pairs
from rope_reference._bound import FORMATS, arithmetic_dtype
from rope_reference._pairs import Factors

_ENOUGH_TO_SEE_A_BIAS = 12
_TROUBLES = {
    "tiny": "tiny values underflow",
    "huge": "huge values overflow or are clamped",
    "cancelling": "it loses accuracy where the two products cancel",
    "asymmetric": "it loses accuracy where a pair's values differ in size",
}


def _imprecise(key: str, sentence: str) -> Explanation:
    return Explanation("arithmetic-precision", key, sentence)


def looser_arithmetic(seen: Pairs) -> Explanation:
    dtype, shrank = seen.case.dtype, (seen.got.abs() < seen.expected.abs())[seen.wrong]
    native = 'here it meets arithmetic="native"'
    if not shrank.all():
        return _imprecise(
            "rounds-often", f"it rounds to {dtype} along the way, not once at the end; {native}"
        )
    if len(shrank) >= _ENOUGH_TO_SEE_A_BIAS:
        return _imprecise(
            "truncates", f"its results are cut off toward zero, not rounded to the nearest {dtype}"
        )
    return _imprecise("not-nearest", f"its results are not always the nearest {dtype}; {native}")


@probe
def lost_bits(seen: Pairs) -> Explanation | None:
    case, contract = seen.case, seen.contract
    declared = FORMATS[arithmetic_dtype(case.dtype, contract.arithmetic)].precision
    for dtype in ("float32", "float16", "bfloat16"):
        if FORMATS[dtype].precision >= declared:
            continue
        if not (seen.compared_under(replace(contract, working_dtype=dtype)).ratio > 1).any():
            sentence = f"{case.dtype} tensors get about the accuracy of {dtype}"
            narrow = Factors(*(factor.to(getattr(torch, dtype)).double() for factor in seen.factors))
            if seen.explained_by(seen.written(*narrow.turn(seen.u, seen.v))):
                return _imprecise(f"factors-in-{dtype}", f"{sentence}: cos and sin are rounded to it")
            return _imprecise(f"works-in-{dtype}", f"{sentence}: its inputs, factors or sums lose bits")
    length = seen.by_pair(seen.expected, torch.hypot)
    if (seen.by_pair(seen.got - seen.expected, torch.hypot) <= 2.0**-5 * length).all():
        return _imprecise("loses-bits", "its errors look like rounding, but of more bits than it may lose")
    return None


@probe
def special_values(seen: Pairs) -> Explanation | None:
    data = seen.case.data
    if data == "normal" or not seen.passes_with(data="normal"):
        return None
    if data != "nonfinite":
        return _imprecise(data, f"{_TROUBLES[data]}, though ordinary data passes")
    if seen.got[seen.wrong].isfinite().all() and not seen.x[seen.wrong].isfinite().all():
        return _imprecise("nan-vanishes", "a NaN or an infinity in the input vanishes from the output")
    if not seen.wrong[..., seen.in_span].any():
        sentence = "channels outside the span go through arithmetic, which changes NaN, infinity or -0"
        return Explanation("span", "not-copied", f"{sentence}; copy them")
    return Explanation("pairing", "nan-spreads", "a NaN or an infinity spreads beyond its own pair")
