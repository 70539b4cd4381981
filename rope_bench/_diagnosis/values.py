"""Wrong values, taken through each measurement in turn, the most specific first."""

from collections.abc import Callable

import torch

from rope_bench._checks.accuracy import Contract, Judge
from rope_bench._diagnosis import structure
from rope_bench._diagnosis.angles import explain_angles
from rope_bench._diagnosis.explanation import Explanation
from rope_bench._diagnosis.formula import explain_formula
from rope_bench._diagnosis.observation import Observation
from rope_reference._bound import FORMATS, arithmetic_dtype

# Whether the case passes with these axes changed.
Needs = Callable[..., bool]


def explain_values(seen: Observation, meets: Contract | None, passes_with: Needs) -> Explanation:
    case = seen.case
    if found := structure.explain_missing(seen):
        return found
    if case.data != "normal" and passes_with(data="normal"):
        return _special_data(seen)
    small_positions = {"positions": "scattered", "max_position": 40, "scaling": "none"}
    if structure.is_unrotated(seen) and not (case.positions != "sequence" and passes_with(**small_positions)):
        return structure.explain_unrotated(seen)
    if case.inplace and passes_with(inplace=False) and not meets:
        found = explain_formula(seen)
        return found or Explanation(
            "aliasing", f"in place, it overwrites {seen.where()} before it has read them"
        )
    if not seen.got[seen.wrong].isfinite().all():
        return _overflow(seen, passes_with)
    found = explain_formula(seen) or structure.explain_pass_through(seen) or _pair_by_pair(seen, meets)
    found = found or structure.explain_routing(seen) or structure.explain_blocks(seen)
    if found and found.cause == "pairing" and passes_with(head_dim=case.rotary_dim, rotary_start=0):
        return Explanation("span", f"{found.sentence}; it is right when the whole head rotates")
    return found or _by_elimination(seen, passes_with)


def _pair_by_pair(seen: Observation, meets: Contract | None) -> Explanation | None:
    """For outputs that are each their pair's input, turned and scaled."""
    wrong = seen.by_pair(seen.wrong, torch.logical_or)
    due = seen.by_pair(seen.expected, torch.complex)
    # Short pairs would drown the measurement in their rounding.
    clear = wrong & (due.abs() >= due.abs()[wrong].median() / 4)
    factor = (seen.by_pair(seen.got, torch.complex) / due)[clear]
    roundoff = FORMATS[seen.case.dtype].roundoff
    gain, turn = float(factor.abs().median()), float(factor.angle().abs().max())
    spread = float((factor.abs() - gain).abs().max())
    if spread <= abs(gain - 1) / 3 and turn <= abs(gain - 1) / 2 and abs(gain - 1) > 4 * roundoff:
        magnitude = seen.problem.magnitude
        hints = {1 / magnitude: "is not applied", magnitude: "is applied twice"} if magnitude != 1 else {}
        hint = next(
            (f": the magnitude {text}" for at, text in hints.items() if abs(gain / at - 1) < 0.01), ""
        )
        return Explanation(
            "magnitude", f"pairs are scaled by {gain * magnitude:.5g}, not {magnitude:.5g}{hint}"
        )
    turned = spread <= 2.0**-5 * gain and turn > 3 * max(spread, roundoff)
    if meets and meets.arithmetic == seen.subject.contract.arithmetic:
        sentence = f'its angles are off by up to {turn:.2g} rad, more than angles="{seen.subject.contract.angles}" allows'
        return Explanation("angle-precision", f'{sentence}; it meets angles="{meets.angles}"')
    if turned and not meets and (found := explain_angles(seen)):
        return found
    return _arithmetic(seen, meets)


def _arithmetic(seen: Observation, meets: Contract | None) -> Explanation | None:
    case, contract = seen.case, seen.subject.contract
    rotated = seen.wrong & seen.in_span
    if meets:
        truncates = int(rotated.sum()) >= 8 and (seen.got.abs() < seen.expected.abs())[rotated].all()
        if truncates:
            return Explanation(
                "arithmetic-precision", f"its results are cut off, not rounded to the nearest {case.dtype}"
            )
        sentence = (
            f'it rounds to {case.dtype} along the way, not once at the end; it meets arithmetic="native"'
        )
        return Explanation("arithmetic-precision", sentence)
    declared = FORMATS[arithmetic_dtype(case.dtype, contract.arithmetic)].precision
    for dtype in ("float32", "float16", "bfloat16"):
        if FORMATS[dtype].precision < declared:
            found = Judge(seen.problem, contract, dtype).compare(seen.piece, seen.input, seen.output)
            if not (found.ratio > 1).any():
                sentence = f"{case.dtype} tensors get the accuracy of {dtype}: inputs, factors or sums pass through it"
                return Explanation("arithmetic-precision", sentence)
    length = seen.by_pair(seen.expected, torch.hypot)
    if (seen.by_pair(seen.got - seen.expected, torch.hypot) <= 2.0**-5 * length).all():
        return Explanation(
            "arithmetic-precision", "its errors look like rounding, but of more bits than it may lose"
        )
    return None


def _special_data(seen: Observation) -> Explanation:
    if seen.case.data != "nonfinite":
        trouble = {
            "tiny": "tiny values underflow",
            "huge": "huge values overflow or are clamped",
            "cancelling": "it loses accuracy where the two products cancel",
        }.get(seen.case.data, "it loses accuracy where a pair's values differ in size")
        return Explanation("arithmetic-precision", f"{trouble}, though ordinary data passes")
    if (seen.wrong & ~seen.in_span).any():
        sentence = (
            "channels outside the span go through arithmetic, which changes NaN, infinity or -0; copy them"
        )
        return Explanation("span", sentence)
    if seen.got[seen.wrong].isfinite().all():
        return Explanation(
            "arithmetic-precision", "a NaN or an infinity in the input vanishes from the output"
        )
    return Explanation(
        "pairing", "a NaN or an infinity spreads to other pairs, which are multiplied in by zero"
    )


def _overflow(seen: Observation, passes_with: Needs) -> Explanation:
    sentence = f"{seen.where()} are NaN or infinite"
    if seen.case.scaling != "none" and passes_with(scaling="none"):
        return Explanation("frequency", f"{sentence} under {seen.case.scaling} scaling")
    if passes_with(max_position=40, seq=min(seen.case.seq, 7)):
        return Explanation("angle-precision", f"{sentence} at large positions: positions or angles overflow")
    return Explanation("unknown", sentence)


def _by_elimination(seen: Observation, passes_with: Needs) -> Explanation:
    case, place = seen.case, f"{seen.where()} are wrong"
    if passes_with(sections="none"):
        return Explanation("axis", f"{place}, but right with a single position axis")
    if case.source == "angles" and passes_with(scaling="none"):
        return Explanation("frequency", f"{place} under {case.scaling} scaling, but right without it")
    if passes_with(head_dim=case.rotary_dim, rotary_start=0):
        return Explanation("span", f"{place}, but right when the whole head rotates")
    if passes_with(pairing="half", output_pairing="half"):
        return Explanation("pairing", f"{place}, but right with half pairing")
    if passes_with(positions="sequence") or passes_with(positions="scattered", max_position=40):
        return Explanation("position", f"{place}, but right at other positions")
    return Explanation("unknown", f"{place}, in no pattern that the probes recognise")
