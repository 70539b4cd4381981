"""Pairs that turn, for all their tokens, at another rate."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from rope_bench._cases import scaling
from rope_bench._cases.case import Case
from rope_bench._cases.resolve import vary
from rope_bench._stages.explanation import Explanation, numbered, probe
from rope_bench._stages.rotation.probes.ladders import USUAL_FACTORS, Angles, Values, likely_scalings
from rope_bench._stages.rotation.probes.pairs import ROUNDED, Pairs, Turns
from rope_reference._scaling import ladder, scaled_frequencies

_SLIGHT = 2.0**-11  # the relative error of one rounding to float16
_FEWEST_PAIRS = 4  # with fewer, some guess would fit by chance


class _Guess(NamedTuple):
    omega: Values
    found: Explanation


@probe
def known_frequencies(turns: Turns) -> Explanation | None:
    """The usual mistakes. A guess is tried on the angles themselves, so it needs only one far token."""
    case, omega = turns.seen.case, turns.omega.numpy()
    is_one_position = len(turns.position[turns.position != 0].unique()) < 2
    if case.source != "angles" or (is_one_position and len(omega) < _FEWEST_PAIRS):
        return None
    angles = turns.angles.thinned()
    return _closest(turns, [*_slips(case, omega), *_other_bases(case, omega, angles)])


def _closest(turns: Turns, guesses: Sequence[_Guess]) -> Explanation | None:
    """The first of those that fit best, if it leaves little of the error."""
    angles, omega = turns.angles.thinned(), turns.omega.numpy()
    used, found = guesses[angles.closest([guess.omega for guess in guesses])[0]]
    share, change = turns.angles.cost(used) / turns.angles.cost(omega), torch.tensor(used) - turns.omega
    if not turns.fits(turns.position * change).all():
        return None
    if not (share < 1 / 4 or (share < 1 and _is_right_with(turns.seen, change))):
        return None
    if found.cause != "frequency":
        return found
    differs = ~torch.isclose(torch.tensor(used), turns.omega, rtol=1e-9, atol=0)
    return replace(found, sentence=f"{_speeds(turns, torch.tensor(used), differs)}: {found.sentence}")


def _is_right_with(seen: Pairs, change: torch.Tensor) -> bool:
    """For an error that is hardly above the rounding."""
    further = seen.rotation.table_positions(seen.piece) * change.to(seen.x.device)
    further = -further if seen.case.conjugate != seen.case.backward else further
    pairs = seen.by_pair(seen.expected, torch.complex) * torch.exp(1j * further)
    return bool(((seen.got - seen.written(pairs.real, pairs.imag)).abs() <= seen.allowed).all())


def _slips(case: Case, omega: Values) -> Iterator[_Guess]:
    for other, key, words in misreadings(case):
        yield _Guess(scaling.frequencies(other)[0], Explanation("frequency", key, words))
    for name in ("bfloat16", "float16"):
        sentence = f"its frequencies are rounded to {name}, as by a cast of inv_freq"
        rounded = torch.tensor(omega).to(getattr(torch, name)).double().numpy()
        yield _Guess(rounded, Explanation("angle-precision", "rounded-frequencies", sentence))
    if case.partial and (whole := vary(case, rotary_dim=1.0, rotary_start=0)):
        sentence = "the exponent of the base is divided by head_dim, not by rotary_dim"
        yield _Guess(
            scaling.frequencies(whole)[0][: len(omega)], Explanation("frequency", "by-head-dim", sentence)
        )
    # Fewer adjacent pairs keep their partners, so only their frequencies show it.
    for width in range(4, case.rotary_dim, 4) if case.pairing == "adjacent" else ():
        if narrow := vary(case, rotary_dim=width):
            padded = np.pad(scaling.frequencies(narrow)[0], (0, len(omega) - width // 2))
            sentence = f"it rotates {width} channels, not {case.rotary_dim}"
            yield _Guess(padded, Explanation("span", "other-span", sentence))
    parameters = scaling.rope_config(case)["rope_parameters"]
    for factor in USUAL_FACTORS if "factor" in parameters else ():
        sentence = f"its {case.scaling} scaling has the factor {factor:g}, not {parameters['factor']:g}"
        yield _Guess(_with(case, factor=factor), Explanation("frequency", "other-factor", sentence))
    if case.scaling in ("yarn", "llama3") and "factor" in parameters:
        ends = ladder(case.base, case.rotary_dim) * (1 + 1 / parameters["factor"])
        sentence = f"its {case.scaling} ramp is the wrong way round, so it slows the fast pairs"
        yield _Guess(ends - omega, Explanation("frequency", "ramp-reversed", sentence))


def _with(case: Case, **changes: float) -> Values:
    config = scaling.rope_config(case)
    return scaled_frequencies(
        case.rotary_dim,
        config["rope_parameters"] | changes,
        max_position_embeddings=config["max_position_embeddings"],
        seq_len=scaling.context_length(case),
    )[0]


def _other_bases(case: Case, omega: Values, angles: Angles) -> Iterator[_Guess]:
    if len(omega) < _FEWEST_PAIRS:
        return
    for own in dict.fromkeys(filter(None, (case, vary(case, scaling="none")))):
        for base in angles.bases(lambda base, own=own: _with(own, rope_theta=base)):  # type: ignore[misc]
            if abs(base / case.base - 1) <= _SLIGHT:
                continue
            sentence = f"its base is {base:,.10g}, not {case.base:,.10g}"
            if own != case:
                sentence += f", and the {case.scaling} scaling is not applied"
            elif case.scaling == "dynamic":
                sentence = f"it scales as for another length, or {sentence}"
            elif math.isclose(base**2, case.base, rel_tol=0.01) or math.isclose(
                base, case.base**2, rel_tol=0.01
            ):
                sentence += ", as when the exponent is off by a factor of 2"
            yield _Guess(_with(own, rope_theta=base), Explanation("frequency", "other-ladder", sentence))


@probe
def other_scaling(turns: Turns) -> Explanation | None:
    case = turns.seen.case
    if case.source != "angles" or len(turns.omega) < 2 * _FEWEST_PAIRS:
        return None
    guesses, key = [], "other-speed" if case.scaling == "none" else "scaled-otherwise"
    for keys, omega, _ in likely_scalings(turns.angles, case.base):
        stated = ", ".join(f"{name}={value}" for name, value in keys.items() if not name.startswith("rope_"))
        sentence = f"it scales as {keys['rope_type']} does with {stated}"
        guesses.append(_Guess(omega, Explanation("frequency", key, sentence)))
    return _closest(turns, guesses)


@probe
def other_frequencies(turns: Turns) -> Explanation | None:
    case, position, wrong = turns.seen.case, turns.position, turns.off.any(0)
    if len(position[position != 0].unique()) < 2:
        return None
    used = torch.from_numpy(turns.angles.rates(near=turns.omega.numpy()))
    if not turns.fits(position * (used - turns.omega))[:, wrong].all():
        return None
    pair, ratio = int(wrong.long().argmax()), (used / turns.omega)[wrong]
    if case.source != "angles":
        if (column := int((turns.omega - used[pair]).abs().argmin())) != pair:
            sentence = f"it steps wrongly through the table: pair {pair} takes column {column}"
            return Explanation(
                "pairing" if case.pairing == "adjacent" else "frequency", "other-column", sentence
            )
    elif (size := float((ratio - 1).abs().max())) <= ROUNDED and _is_rounding(ratio):
        return Explanation(
            "angle-precision",
            "rounded-frequencies",
            f"its frequencies are rounded, by up to {size:.1e} of their size",
        )
    sentence = _speeds(turns, used, wrong)
    if case.scaling != "none":
        return Explanation("frequency", "scaled-otherwise", f"{sentence} under {case.scaling} scaling")
    key, why = _implied_ladder(used, case)
    return Explanation("frequency", key or "other-speed", f"{sentence}: {why}" if why else sentence)


def _speeds(turns: Turns, used: torch.Tensor, wrong: torch.Tensor) -> str:
    pairs, ratio = wrong.nonzero()[:, 0].tolist(), (used / turns.omega)[wrong]
    speed = _speed(float(ratio.min()), float(ratio.max()))
    return f"{numbered('pair', pairs)} {'turns' if len(pairs) == 1 else 'turn'} {speed}"


def misreadings(case: Case) -> Iterator[tuple[Case, str, str]]:
    """The case as a kernel would take it that overlooks one thing about its frequencies or magnitude."""
    if case.source != "angles":
        return
    given = json.loads(case.scaling_parameters or "{}")
    others = [(vary(case, scaling="none"), "unscaled", f"the {case.scaling} scaling is not applied")]
    others.append(
        (vary(case, base=10000.0), "usual-base", f"the base is taken to be 10,000, not {case.base:,.10g}")
    )
    # At a threshold, a length that is one off looks the same as a threshold that is ignored.
    if case.scaling in ("dynamic", "longrope"):
        length = scaling.context_length(case)
        for other in (length + 1, length - 1):
            changed = vary(case, positions="scattered", max_position=max(other - 1, 1), seq=other)
            others.append(
                (changed, "other-length", f"it scales as for a length of {other:,}, not {length:,}")
            )
    for keys in (*([key] for key in given), ["beta_fast", "beta_slow"], ["mscale", "mscale_all_dim"]):
        rest = json.dumps({key: value for key, value in given.items() if key not in keys})
        verb = "is" if len(keys) == 1 else "are"
        words = f"{' and '.join(keys)} {verb} ignored"
        others.append((vary(case, scaling_parameters=rest), f"without-{'-'.join(keys)}", words))
    if case.scaling == "longrope":
        for kind, other in (("short", 2), ("long", 2**31)):
            changed = vary(case, positions="scattered", max_position=other - 1)
            others.append((changed, f"{kind}-factors", f"it takes {kind}_factor at a length of {length:,}"))
    yield from ((other, key, words) for other, key, words in others if other and other != case)


def _is_rounding(ratio: torch.Tensor) -> bool:
    """Rounding errors are slight, or change sign from pair to pair; a wrong formula drifts."""
    return bool((ratio - 1).abs().max() <= _SLIGHT or ((ratio[1:] > 1) != (ratio[:-1] > 1)).sum() >= 2)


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
    return "other-ladder", f"its frequencies follow base^(-2j/{width:.4g}), not base^(-2j/{case.rotary_dim})"
