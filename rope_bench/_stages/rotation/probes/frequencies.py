"""Pairs that turn, for all their tokens, at another rate."""

import json
import math
from collections.abc import Iterator

import torch

from rope_bench._cases import scaling
from rope_bench._cases.case import Case
from rope_bench._cases.resolve import vary
from rope_bench._stages.explanation import Explanation, numbered, probe
from rope_bench._stages.rotation.probes.pairs import ROUNDED, Turns, unwrapped

_SLIGHT = 2.0**-11  # the relative error of one rounding to float16


@probe
def other_frequencies(turns: Turns) -> Explanation | None:
    case, position, wrong = turns.seen.case, turns.position, turns.off.any(0)
    if len(position[position != 0].unique()) < 2:
        return None
    used, key, why = turns.omega + unwrapped(turns.miss.T, position.T), "", ""
    for other, misread, words in misreadings(case):
        omega = torch.tensor(scaling.frequencies(other)[0])
        if turns.fits(position * (omega - turns.omega)).all():
            used, key, why = omega, misread, words
            break
    if not turns.fits(position * (used - turns.omega))[:, wrong].all():
        return None
    pairs, ratio = wrong.nonzero()[:, 0].tolist(), (used / turns.omega)[wrong]
    low, high = float(ratio.min()), float(ratio.max())
    if case.source != "angles":
        if (column := int((turns.omega - used[pairs[0]]).abs().argmin())) != pairs[0]:
            sentence = f"it steps wrongly through the table: pair {pairs[0]} takes column {column}"
            return Explanation(
                "pairing" if case.pairing == "adjacent" else "frequency", "other-column", sentence
            )
    elif not why and (size := max(high - 1, 1 - low)) <= ROUNDED and _is_rounding(turns, ratio):
        return Explanation(
            "angle-precision",
            "rounded-frequencies",
            f"its frequencies are rounded, by up to {size:.1e} of their size",
        )
    sentence = f"{numbered('pair', pairs)} {'turns' if len(pairs) == 1 else 'turn'} {_speed(low, high)}"
    if not why and case.scaling != "none":
        return Explanation("frequency", "scaled-otherwise", f"{sentence} under {case.scaling} scaling")
    if not why:
        key, why = _implied_ladder(used, case)
    return Explanation("frequency", key or "other-speed", f"{sentence}: {why}" if why else sentence)


def misreadings(case: Case) -> Iterator[tuple[Case, str, str]]:
    """The case as a kernel would take it that overlooks one thing about its frequencies or magnitude."""
    if case.source != "angles":
        return
    given = json.loads(case.scaling_parameters or "{}")
    others = [(vary(case, scaling="none"), "unscaled", f"the {case.scaling} scaling is not applied")]
    others.append((vary(case, base=10000.0), "usual-base", "the base is taken to be 10,000"))
    for keys in (*([key] for key in given), ["beta_fast", "beta_slow"], ["mscale", "mscale_all_dim"]):
        rest = json.dumps({key: value for key, value in given.items() if key not in keys})
        verb = "is" if len(keys) == 1 else "are"
        words = f"{' and '.join(keys)} {verb} ignored"
        others.append((vary(case, scaling_parameters=rest), f"without-{'-'.join(keys)}", words))
    if case.scaling in ("dynamic", "longrope"):
        length = scaling.context_length(case)
        for other in (length + 1, length - 1):
            changed = vary(case, positions="scattered", max_position=max(other - 1, 1), seq=other)
            others.append(
                (changed, "other-length", f"it scales as for a length of {other:,}, not {length:,}")
            )
    yield from ((other, key, words) for other, key, words in others if other and other != case)


def _is_rounding(turns: Turns, ratio: torch.Tensor) -> bool:
    """Rounding errors are slight, match a short float or change sign by pair; a wrong formula drifts."""
    if (ratio - 1).abs().max() <= _SLIGHT:
        return True
    for short in (torch.bfloat16, torch.float16):
        if turns.fits(turns.position * (turns.omega.to(short).double() - turns.omega)).all():
            return True
    return int(((ratio[1:] > 1) != (ratio[:-1] > 1)).sum()) >= 2


def _speed(low: float, high: float) -> str:
    if math.isinf(high):
        return "although the frequency is zero"
    if max(abs(low), abs(high)) < 1e-6:
        return "not at all"
    digits = 3 if min(abs(low - 1), abs(high - 1)) > 0.02 else 6
    if low < 1 < high or low <= 0:
        return f"at {low:.{digits}g} to {high:.{digits}g} times the right speed"
    ends = (low, high) if low > 1 else (1 / high, 1 / low)
    figures = dict.fromkeys(f"{end:#.{digits}g}".rstrip(".") for end in ends)
    return f"{' to '.join(figures)} times too {'fast' if low > 1 else 'slow'}"


def _implied_ladder(used: torch.Tensor, case: Case) -> tuple[str, str]:
    """The key and words for the formula that the frequencies follow, if they fall in even ratios."""
    if case.source != "angles" or len(used) < 3 or (used[:4] <= 0).any():
        return "", ""
    steps = used[:4].log().diff()
    if not (steps / steps[0] - 1).abs().max() <= 0.01:
        return "", ""
    width = -2 * math.log(case.base) / float(steps.mean())
    first_error, same_ratios = abs(float(used[0]) - 1), abs(width / case.rotary_dim - 1) < 0.001
    if same_ratios and first_error > 0.001:
        return "first-frequency", f"its first frequency is {used[0]:.4g}, not 1"
    if same_ratios or first_error > 0.01:
        return "", ""
    if case.partial and abs(width / case.head_dim - 1) < 0.01:
        return "by-head-dim", "the exponent of the base is divided by head_dim, not by rotary_dim"
    return "other-ladder", f"its frequencies follow base^(-2j/{width:.4g}), not base^(-2j/{case.rotary_dim})"
