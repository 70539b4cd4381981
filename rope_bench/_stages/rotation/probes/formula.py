"""Outputs that follow the general form with one of its choices made otherwise."""

import itertools
from collections.abc import Iterator

import torch

from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.rotation.factors import widen
from rope_bench._stages.rotation.probes.pairs import Pairs
from rope_reference._pairs import Factors, pair_channels

_Candidates = Iterator[tuple[torch.Tensor, Explanation]]


@probe
def other_formula(seen: Pairs) -> Explanation | None:
    candidates = itertools.chain(_signs(seen), _halves(seen), _order(seen), _channels(seen), _tables(seen))
    found = next((explanation for output, explanation in candidates if seen.explained_by(output)), None)
    if found and not (seen.covers(2) or found.cause == "aliasing"):
        return seen.located(found.cause, found.key, f"in {{where}}, {found.sentence}")
    return found


def _turned(seen: Pairs, *factors: torch.Tensor) -> torch.Tensor:
    return seen.written(*Factors(*factors).turn(seen.u, seen.v))


def _signs(seen: Pairs) -> _Candidates:
    case, (c1, s1, c2, s2) = seen.case, seen.factors
    key, why = "sine-flipped", "the sign of the sine is flipped"
    if case.backward and seen.passes_with(backward=False):
        key, why = "not-reversed", "the backward pass must turn the other way"
    elif case.conjugate and seen.passes_with(conjugate=False):
        key, why = "conjugate", "conjugate is ignored, or applied twice"
    yield _turned(seen, c1, -s1, c2, -s2), Explanation("direction", key, f"pairs turn the wrong way: {why}")
    for output, factors in (("first", (c1, -s1, c2, s2)), ("second", (c1, s1, c2, -s2))):
        sentence = f"the sine has the wrong sign in each pair's {output} output, so it is not a rotation"
        yield _turned(seen, *factors), Explanation("direction", f"{output}-sine", sentence)
    for output, factors in (("first", (-c1, -s1, c2, s2)), ("second", (c1, s1, -c2, -s2))):
        sentence = f"each pair's {output} output is negated"
        yield _turned(seen, *factors), Explanation("direction", f"{output}-negated", sentence)
    sentence = "the sine is lost, as when a complex table is cast to a real dtype"
    yield _turned(seen, c1, 0 * s1, c2, 0 * s2), Explanation("magnitude", "no-sine", sentence)
    for sign in (1, -1):
        factors = (sign * s1, sign * c1, sign * s2, sign * c2)
        yield (
            _turned(seen, *factors),
            Explanation("direction", "cos-for-sin", "cos and sin have changed places"),
        )


def _halves(seen: Pairs) -> _Candidates:
    if seen.case.source != "full-table":
        return
    c1, s1, c2, s2 = seen.factors
    cause, sentence = "axis", "each sine is taken from the partner's column of the full-width table"
    if seen.case.backward:
        cause = "direction"
        sentence = "the backward pass is not the transpose: the sine is applied on the wrong side of the swap"
    yield _turned(seen, c1, s2, c2, s1), Explanation(cause, "partners-sine", sentence)
    for cos, sin in itertools.product(
        ((c1, c1), (c2, c2), (c1, c2), (c2, c1)), ((s1, s1), (s2, s2), (s1, s2))
    ):
        sentence = "one half of the full-width table is used for both of a pair's outputs"
        yield _turned(seen, cos[0], sin[0], cos[1], sin[1]), Explanation("axis", "one-half", sentence)


def _order(seen: Pairs) -> _Candidates:
    first, second = seen.factors.turn(seen.u, seen.v)
    sentence = "each pair's {} element is overwritten before its partner reads it; load both, then store"
    yield (
        seen.written(first, seen.factors.turn(first, seen.v)[1]),
        Explanation("aliasing", "first-overwritten", sentence.format("first")),
    )
    yield (
        seen.written(seen.factors.turn(seen.u, second)[0], second),
        Explanation("aliasing", "second-overwritten", sentence.format("second")),
    )
    swapped = Explanation("pairing", "outputs-swapped", "each pair's two outputs have changed places")
    yield seen.written(second, first), swapped
    if seen.case.inplace and not seen.covers(2):
        twice = seen.written(*seen.factors.turn(first, second))
        yield twice, seen.located("aliasing", "twice", "it rotates {where} twice")


def _channels(seen: Pairs) -> _Candidates:
    case, pairs = seen.case, seen.rotation.pairs
    wanted = (case.pairing, case.output_pairing)
    starts = dict.fromkeys((case.rotary_start, 0, case.head_dim - case.rotary_dim) if case.partial else (0,))
    for start, pairings in itertools.product(
        starts, (wanted, *itertools.product(("half", "adjacent"), repeat=2))
    ):
        if (start, pairings) == (case.rotary_start, wanted):
            continue
        reads, writes = (pair_channels(p, start, pairs) for p in pairings[:: -1 if case.backward else 1])
        output = seen.x.clone()
        output[..., writes[0]], output[..., writes[1]] = seen.factors.turn(*(seen.x[..., r] for r in reads))
        if start != case.rotary_start:
            sentence = (
                f"it rotates from channel {start} on, but the span starts at channel {case.rotary_start}"
            )
            yield output, Explanation("span", "other-start", sentence)
        else:
            sentence = f"it {pairing_words(*pairings)}, where the right RoPE {pairing_words(*wanted)}"
            yield output, Explanation("pairing", "-to-".join(pairings), sentence)


def _tables(seen: Pairs) -> _Candidates:
    """x·cos + partner·sin, where the two parts were written for different pairings."""
    case, pairs = seen.case, seen.rotation.pairs
    for partners, tables in itertools.permutations(("half", "adjacent")):
        cos, sin = (widen(factor, factor, tables) for factor in seen.factors[:2])
        first, second = pair_channels(partners, 0, pairs)
        factors = Factors(cos[..., first], sin[..., first], cos[..., second], sin[..., second])
        output, (u, v) = seen.x.clone(), pair_channels(partners, case.rotary_start, pairs)
        output[..., u], output[..., v] = factors.turn(seen.x[..., u], seen.x[..., v])
        sentence = (
            f"it {pairing_words(partners, partners)}, but its cos and sin are laid out for {tables} pairs"
        )
        yield output, Explanation("pairing", f"tables-for-{tables}", sentence)


def pairing_words(read: str, written: str) -> str:
    if read != written:
        return f"reads {read} pairs and writes {written} pairs"
    return (
        "pairs adjacent channels (2j, 2j+1)"
        if read == "adjacent"
        else "pairs the halves (as rotate_half does)"
    )
