"""Wrong norms, each tried in the oracle against what the kernel gave."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.norm.gradients import explain_backward
from rope_bench._stages.norm.oracle import Norm, NormBackward
from rope_bench._stages.observation import Observation, Probes
from rope_bench._stages.stage import Bounded, Contract

_USUAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12)
_PAST_CHANCE = 8  # so many wrong elements are not all mended by luck


class _Guess(NamedTuple):
    """What a wrong norm has in place of each right part."""

    key: str
    sentence: str
    normed: torch.Tensor | None = None
    weights: torch.Tensor | float | None = None
    biases: torch.Tensor | None = None


def _explain(norm: Norm, seen: Observation) -> Explanation | None:
    if isinstance(norm, NormBackward):
        return _more_rounding(seen) if seen.meets else explain_backward(norm, seen)
    if norm not in seen.result.path:
        return None if seen.meets else _normed_by_mistake(norm, seen)
    if found := _slight_mistake(norm, seen) or _more_rounding(seen):
        return found
    if seen.meets:
        return None
    return _other_formula(norm, seen) or _other_place(norm, seen) or _other_sizes(norm, seen)


PROBES = Probes(_explain)


@probe
def _slight_mistake(norm: Norm, seen: Observation) -> Explanation | None:
    """It could pass for a rounding, so each guess is held to the declared contract."""
    before = seen.result.path[: seen.result.path.index(norm)]
    given = replace(seen.result, path=before).expected(seen.piece, seen.evidence)
    guesses = list(_narrowed(norm, seen))
    if seen.meets and seen.wrong.sum() >= _PAST_CHANCE:
        guesses += _statistics(norm, seen, given.value)
    for guess in guesses:
        due = _result_of(guess, norm, seen, given, seen.contract)
        if seen.result.compare_from(seen.piece, due, seen.after(norm), seen.evidence).ratio.max() <= 1:
            return Explanation("norm", guess.key, guess.sentence)
    return None


def _narrowed(norm: Norm, seen: Observation) -> Iterator[_Guess]:
    case, name = seen.case, seen.piece.tensor
    if case.weight_dtype == "same":
        return
    narrow = {key: x.to(getattr(torch, case.dtype)).double() for key, x in norm.given.items()}
    weights = narrow.get(f"{name}_weight", 1.0) + case.norm_offset
    for biases in (narrow.get(f"{name}_bias"), None):
        yield _Guess("narrowed", f"its float32 weights are rounded to {case.dtype}", None, weights, biases)


def _result_of(guess: _Guess, norm: Norm, seen: Observation, given: Bounded, contract: Contract) -> Bounded:
    name, right = seen.piece.tensor, norm.formula(contract).normed(torch, *given)
    normed = right if guess.normed is None else right._replace(value=guess.normed)
    weights = norm.weights(name) if guess.weights is None else guess.weights
    biases = norm.biases(name) if guess.biases is None else guess.biases
    return norm.weighted(normed, weights, biases, contract)


@probe
def _more_rounding(seen: Observation) -> Explanation | None:
    if not seen.meets or (met := seen.meets.norm_rounding) == seen.contract.norm_rounding:
        return None
    sentence = (
        f'the norm rounds to {seen.case.dtype} more often than declared; here it meets norm_rounding="{met}"'
    )
    return Explanation("arithmetic-precision", f"norm-rounds-{met}", sentence)


@probe
def _normed_by_mistake(norm: Norm, seen: Observation) -> Explanation | None:
    contract = seen.lenient.contract
    normed, as_wide_as_k = (
        norm.formula(contract).normed(torch, seen.x),
        seen.x.shape[-1] == seen.case.head_dim,
    )
    guesses: list[tuple[torch.Tensor | float, torch.Tensor | None]] = [(1.0, None)]
    if as_wide_as_k:
        guesses.append((norm.weights("k"), norm.biases("k")))
    for weights, biases in guesses:
        if seen.follows(norm, norm.weighted(normed, weights, biases, contract)):
            return Explanation("norm", "v-normed", "v is normed, though it should only be stored")
    return None


@probe
def _other_formula(norm: Norm, seen: Observation) -> Explanation | None:
    given = seen.given_to(norm)
    for guess in (*_statistics(norm, seen, given.value), *_weights(norm, seen), *_biases(norm, seen)):
        if seen.follows(norm, _result_of(guess, norm, seen, given, seen.lenient.contract)):
            return Explanation("norm", guess.key, guess.sentence)
    return None


def _statistics(norm: Norm, seen: Observation, x: torch.Tensor) -> Iterator[_Guess]:
    case, name, formula = seen.case, seen.piece.tensor, norm.formula(seen.contract)
    centred = x - formula.mean(x) if case.centred else x
    weights, mean, eps, width = norm.weights(name), formula.mean(centred**2), case.eps, formula.width(x)
    span = slice(case.rotary_start, case.rotary_start + case.rotary_dim)
    padded, other = 1 << (width - 1).bit_length(), "head" if case.norm == "token" else "token"
    of_span, narrow = formula.mean(centred[..., span] ** 2), formula.mean(centred.half().square().double())
    # What stands under the root, in place of mean + eps.
    radicands = [
        ((mean.sqrt() + eps) ** 2, "eps-outside", "eps is added outside the root"),
        (mean, "no-eps", "eps is left out, or taken to be far smaller"),
        (mean + eps / width, "eps-on-sum", "eps is added to the sum of squares, not to their mean"),
        (mean.clamp(min=eps), "eps-as-floor", "eps is a floor for the mean square, not added to it"),
        *((mean + e, "other-eps", f"eps is taken to be {e:g}, not {eps:g}") for e in (*_USUAL_EPS, eps**2)),
        (mean * width + eps, "sum", "the norm takes the sum of squares, not their mean"),
        ((mean + eps) ** 2, "no-root", "the norm divides by the mean square, with no root"),
        (mean * width / (width - 1) + eps, "unbiased", "the norm divides its sum by one less than the width"),
        (mean * width / padded + eps, "padded", "the norm divides its sum by the next power of two"),
        (mean * case.head_dim / case.rotary_dim + eps, "by-span", "the norm divides its sum by rotary_dim"),
        (of_span + eps, "over-span", "the norm's mean is over the rotated span alone"),
        (
            narrow + eps,
            "float16-squares",
            "the norm's squares are taken in float16, where they overflow or vanish",
        ),
        (
            formula.mean(x**2) + eps,
            "uncentred-squares",
            "the norm divides by the root of mean x², not of the variance",
        ),
    ]
    yield from (_Guess(key, sentence, centred / radicand.sqrt()) for radicand, key, sentence in radicands)
    elsewhere = replace(formula, over=other).normed(torch, x).value
    yield _Guess("other-rows", f"the norm's mean is over each {other}, not each {case.norm}", elsewhere)
    otherwise = replace(formula, centred=not case.centred).normed(torch, x).value
    yield _Guess(
        "centring", f"the norm {'does not subtract' if case.centred else 'subtracts'} the mean", otherwise
    )
    if case.centred and case.norm == "token":
        by_head = replace(formula, centred=False).normed(torch, x - x.mean(-1, keepdim=True)).value
        yield _Guess("head-means", "the norm subtracts each head's own mean, not the token's", by_head)
    yield _Guess("mean-kept", "the norm subtracts the mean only inside the variance", x / (mean + eps).sqrt())
    yield _Guess(
        "weight-first", "the weight comes before the norm", formula.normed(torch, x * weights).value, 1.0
    )
    yield _Guess("not-normed", f"{name} is not normed", x, 1.0, torch.zeros_like(x))
    yield _Guess("only-weighted", f"{name} is weighted, but not normed", x)
    if case.partial:
        for divisor in (mean, of_span):
            mixed, biases = x.clone(), norm.biases(name)
            mixed[..., span] = (
                centred * weights / (divisor + eps).sqrt() + (0 if biases is None else biases)
            )[..., span]
            sentence = "the channels outside the rotated span are not normed"
            yield _Guess("span-only", sentence, mixed, 1.0, torch.zeros_like(x))


def _weights(norm: Norm, seen: Observation) -> Iterator[_Guess]:
    case, name = seen.case, seen.piece.tensor
    if case.weights == "none":
        return
    other = "k" if name == "q" else "q"
    own, others, offset = norm.weights(name), norm.weights(other), case.norm_offset
    if len(others) >= len(own):
        yield _Guess("other-weight", f"{name} is normed with {other}'s weight", weights=others[: len(own)])
    yield _Guess("no-weight", f"{name}'s weight is not applied", weights=1.0)
    yield _Guess("weight-twice", f"{name}'s weight is applied twice", weights=own * own)
    yield _Guess("no-offset", f"norm_offset={offset:g} is not added to the weight", weights=own - offset)
    yield _Guess("offset", "1 is added to the weight, as with norm_offset=1.0", weights=own + 1)
    if case.partial:
        sentence = "the channels outside the rotated span get no weight"
        yield _Guess("span-weight", sentence, weights=own.where(_in_span(seen, own), 1))
    if case.norm == "token":
        yield _Guess("first-head", "the first head's weights serve every head", weights=own[:1])


def _in_span(seen: Observation, like: torch.Tensor) -> torch.Tensor:
    channels = torch.arange(seen.case.head_dim, device=like.device) - seen.case.rotary_start
    return (channels >= 0) & (channels < seen.case.rotary_dim)


def _biases(norm: Norm, seen: Observation) -> Iterator[_Guess]:
    name = seen.piece.tensor
    other = "k" if name == "q" else "q"
    if (own := norm.biases(name)) is None or (others := norm.biases(other)) is None:
        return
    yield _Guess("no-bias", f"{name}'s bias is not added", biases=torch.zeros_like(own))
    yield _Guess(
        "bias-first", "the bias is added before the weight, not after it", biases=own * norm.weights(name)
    )
    yield _Guess("bias-subtracted", f"{name}'s bias is subtracted", biases=-own)
    if seen.case.partial:
        sentence = "the channels outside the rotated span get no bias"
        yield _Guess("span-bias", sentence, biases=own.where(_in_span(seen, own), 0))
    if len(others) >= len(own):
        yield _Guess("other-bias", f"{name} gets {other}'s bias", biases=others[: len(own)])
    if seen.case.norm == "token":
        yield _Guess("first-bias", "the first head's biases serve every head", biases=own[:1])


@probe
def _other_place(norm: Norm, seen: Observation) -> Explanation | None:
    """The norm, its weights or its biases on the other side of the rotation."""
    rotation, piece, lenient = seen.operation.rotation, seen.piece, seen.lenient
    formula, weights, biases = (
        norm.formula(lenient.contract),
        norm.weights(piece.tensor),
        norm.biases(piece.tensor),
    )
    x, late = Bounded(seen.x), seen.case.norm_place == "after"
    # Where every weight is 1, a norm after the rotation only cancels the magnitude.
    if rotation.magnitude != 1 and seen.passes_with(scaling="none", weights="random"):
        return None

    def turned(given: Bounded) -> Bounded:
        return rotation.step(piece, given, lenient)

    def affine(given: Bounded, factor: torch.Tensor | float, term: torch.Tensor | None) -> Bounded:
        assert given.error is not None
        value = given.value * factor + (0 if term is None else term)
        return Bounded(
            value, (2 * given.error * factor).abs() + value.abs() * torch.finfo(seen.input.dtype).eps
        )

    normed = formula.normed(torch, seen.x)
    whole = turned(norm.step(piece, x, lenient)) if late else norm.step(piece, turned(x), lenient)
    guesses = [
        ("weight-last", "the weight is applied after the rotation, not before it",
         affine(turned(norm.weighted(normed, 1.0, None, lenient.contract)), weights, biases)),
        ("bias-last", "the bias is added after the rotation, not before it",
         affine(turned(norm.weighted(normed, weights, None, lenient.contract)), 1.0, biases)),
    ]  # fmt: skip
    sentence = (
        "the norm comes before the rotation, not after it"
        if late
        else "the norm comes after the rotation, not before it"
    )
    for key, words, guess in [("other-place", sentence, whole), *([] if late else guesses)]:
        if seen.follows(norm if late else rotation, guess):
            return Explanation("norm", key, words)
    return None


@probe
def _other_sizes(norm: Norm, seen: Observation) -> Explanation | None:
    """A rotation keeps lengths, so the norm is at fault if only the heads' lengths are wrong."""
    for key, words, changes in (
        ("weights", "every weight is 1", {"weights": "ones"}),
        ("sizes", "all heads are about 1 in size", {"head_sizes": "even"}),
        ("biases", "there is no bias", {"biases": False}),
    ):
        if seen.passes_with(**changes):
            return seen.located("norm", key, f"it is wrong in {{where}}, but right when {words}")
    gains = seen.got.norm(dim=-1) / seen.expected.norm(dim=-1)
    usable = gains.isfinite() & seen.wrong.any(-1)
    by_head = gains[..., None]
    rescaled = (seen.got - seen.expected * by_head).abs() <= 3 * seen.allowed * by_head.clamp(min=1)
    if not usable.any() or not rescaled[usable].all():
        return None
    low, high = float(gains[usable].min()), float(gains[usable].max())
    # One factor for all heads may be a wrong magnitude, unless the unrotated channels have it too.
    comes_first = norm not in seen.after(seen.operation.rotation)
    if (
        comes_first
        and high < low * (1 + 2**-7)
        and not seen.case.partial
        and seen.operation.rotation.magnitude != 1
    ):
        return None
    span = " to ".join(dict.fromkeys((f"{low:.4g}", f"{high:.4g}")))
    sentence = f"the norm leaves heads of {seen.piece.tensor} at {span} times their right size"
    return Explanation("norm", "lengths", sentence)
