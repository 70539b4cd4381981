"""Wrong rotations. The values go through each measurement in turn, the most specific first."""

import torch

from rope_bench._cases import scaling
from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.observation import Observation, Probes, Remedy
from rope_bench._stages.rotation.oracle import Rotation
from rope_bench._stages.rotation.probes import rounding, structure
from rope_bench._stages.rotation.probes.angles import explain_angles
from rope_bench._stages.rotation.probes.formula import other_formula
from rope_bench._stages.rotation.probes.frequencies import known_frequencies, misreadings
from rope_bench._stages.rotation.probes.pairs import Pairs, Turns
from rope_bench._stages.rotation.probes.spans import other_span
from rope_bench._stages.stage import dtype_name
from rope_reference._bound import FORMATS


def _explain(rotation: Rotation, observation: Observation) -> Explanation | None:
    if rotation not in observation.result.path:
        return observation.located(
            "cache", "changed", "it does not keep v as it came: it is wrong in {where}"
        )
    seen = Pairs(observation)
    case, passes_with = seen.case, seen.passes_with
    if found := structure.missing_values(seen) or rounding.special_values(seen) or _overflow(seen):
        return found
    found = structure.unrotated(seen) or other_formula(seen)
    found = found or _other_channels(seen) or _pair_by_pair(seen)
    if not found and case.inplace and passes_with(inplace=False):
        return seen.located(
            "aliasing", "in-place", "in place it is wrong in {where}, and out of place it is not"
        )
    found = found or structure.other_sources(seen) or structure.other_matrices(seen)
    if not found:
        return _by_elimination(seen)
    if found.cause == "pairing" and passes_with(head_dim=case.rotary_dim, rotary_start=0):
        return found.qualified("partial", after="; it is right when the whole head rotates", cause="span")
    if found.cause == "direction" and passes_with(positions="scattered", max_position=40):
        which = "negative" if case.positions == "negative" else "large"
        return Explanation("position", f"sign-of-{which}", f"{which} positions get the wrong sign")
    if found.cause == "position" and passes_with(sections="none"):
        return found.qualified("sections", before="with several position axes, ", cause="axis")
    return found


PROBES = Probes(_explain)


def _other_channels(seen: Pairs) -> Explanation | None:
    outside = structure.changes_outside_the_span(seen)
    return outside if outside and outside.cause != "span" else other_span(seen) or outside


def _pair_by_pair(seen: Pairs) -> Explanation | None:
    """For outputs that are each their own pair's input, turned and scaled."""
    wrong = seen.by_pair(seen.wrong, torch.logical_or)
    due = seen.by_pair(seen.expected, torch.complex)
    # Short pairs would drown the measurement in their rounding.
    clear = wrong & (due.abs() >= due.abs()[wrong].median() / 4)
    factor = (seen.by_pair(seen.got, torch.complex) / due)[clear]
    roundoff, contract, meets = FORMATS[dtype_name(seen.output.dtype)].roundoff, seen.contract, seen.meets
    gain, turn = float(factor.abs().median()), float(factor.angle().abs().max())
    spread = float((factor.abs() - gain).abs().max())
    steady = len(factor) > 2 and spread <= abs(gain - 1) / 3 and turn <= abs(gain - 1) / 2
    if steady and abs(gain - 1) > 4 * roundoff:
        return _magnitude(seen, gain)
    if meets and meets.arithmetic == contract.arithmetic:
        sentence = f'its angles are off by up to {turn:.2g} rad, more than angles="{contract.angles}" allows'
        sentence += f'; here it meets angles="{meets.angles}"'
        return Explanation("angle-precision", f"meets-{meets.angles}", sentence)
    if meets:
        return rounding.looser_arithmetic(seen)
    if spread <= 2.0**-5 * gain:
        turns = Turns(seen)
        found = known_frequencies(turns) if turns.heads_agree else None
        found = found or (explain_angles(turns) if turn > 3 * max(spread, roundoff) else None)
        if found and abs(gain - 1) > 2.0**-5:
            return found.qualified("scaled", after=f"; and {_magnitude(seen, gain).sentence}")
        if found:
            return found
    return rounding.lost_bits(seen)


def _magnitude(seen: Pairs, gain: float) -> Explanation:
    due = seen.rotation.magnitude
    guesses = [
        (1.0, "none", "the magnitude is not applied"),
        (due**2, "twice", "the magnitude is applied twice"),
        (due * seen.case.head_dim**-0.5, "softmax", "the softmax's scale is applied too"),
    ]
    guesses += [(scaling.frequencies(other)[1], key, words) for other, key, words in misreadings(seen.case)]
    found = Explanation("magnitude", "scaled", f"pairs are scaled by {gain * due:.6g}, not {due:.6g}")
    for value, key, words in guesses:
        if abs(gain * due - value) < abs(due - value) / 20:
            return found.qualified(key, after=f": {words}")
    return found


@probe
def _overflow(seen: Pairs) -> Explanation | None:
    case, sentence = seen.case, "it gives NaN or infinity in {where}"
    if seen.got[seen.wrong].isfinite().all():
        return None
    if seen.passes_with(scaling="none"):
        return seen.located("frequency", "overflow", f"{sentence} under {case.scaling} scaling")
    if case.positions == "negative" and seen.passes_with(positions="scattered"):
        return seen.located("position", "overflow", f"{sentence} at negative positions")
    if seen.passes_with(max_position=40, seq=min(case.seq, 7)):
        return seen.located("angle-precision", "overflow", f"{sentence} at large positions")
    return seen.located("unknown", "overflow", sentence)


@probe
def _by_elimination(seen: Pairs) -> Explanation | None:
    case = seen.case
    remedies = [
        Remedy("axis", "with a single position axis", {"sections": "none"}),
        Remedy("frequency", f"without the {case.scaling} scaling", {"scaling": "none"}),
        Remedy("frequency", "with base 10,000", {"base": 10000.0}),
        Remedy("span", "when the whole head rotates", {"head_dim": case.rotary_dim, "rotary_start": 0}),
        Remedy("pairing", "with half pairing", {"pairing": "half", "output_pairing": "half"}),
        Remedy("position", "at positions 0, 1, 2 and so on", {"positions": "sequence"}),
        Remedy("position", "at small positions", {"positions": "scattered", "max_position": 40}),
    ]
    for remedy in remedies:
        if seen.passes_with(**remedy.changes):
            return seen.located(
                remedy.cause, remedy.key, f"it is wrong in {{where}}, but right {remedy.words}"
            )
    return None
