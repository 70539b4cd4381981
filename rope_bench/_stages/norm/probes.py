"""Wrong norms, each tried in the oracle against what the kernel gave."""

from collections.abc import Iterator

import torch

from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.norm.oracle import Norm
from rope_bench._stages.observation import Observation, Probes
from rope_bench._stages.stage import Bounded
from rope_reference._fused import mean_square

_USUAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12)
# What is normed, the weights that it is multiplied by, and the mistake's key and sentence.
_Guesses = Iterator[tuple[torch.Tensor, torch.Tensor | float, str, str]]


def _explain(norm: Norm, seen: Observation) -> Explanation | None:
    if seen.meets:
        return _more_rounding(seen)
    if norm not in seen.result.path:
        return _normed_by_mistake(norm, seen)
    return _other_formula(norm, seen) or _weighted_after_the_rotation(norm, seen) or _other_sizes(seen)


PROBES = Probes(_explain)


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
    normed, as_wide_as_k = norm.normed(seen.x), seen.x.shape[-1] == seen.case.head_dim
    for weights in (1.0, norm.weights("k")) if as_wide_as_k else (1.0,):
        if seen.follows(norm, norm.weighted(normed, weights, seen.lenient.contract)):
            return Explanation("norm", "v-normed", "v is normed, though it should only be stored")
    return None


@probe
def _other_formula(norm: Norm, seen: Observation) -> Explanation | None:
    for normed, weights, key, sentence in (*_statistics(norm, seen), *_weights(norm, seen)):
        if seen.follows(norm, norm.weighted(normed, weights, seen.lenient.contract)):
            return Explanation("norm", key, sentence)
    return None


def _statistics(norm: Norm, seen: Observation) -> _Guesses:
    x, case, name = seen.x, seen.case, seen.piece.tensor
    weights, mean, eps = norm.weights(name), mean_square(x, case.norm), case.eps
    width = case.head_dim * (x.shape[-2] if case.norm == "token" else 1)
    span = slice(case.rotary_start, case.rotary_start + case.rotary_dim)
    padded, other = 1 << (width - 1).bit_length(), "head" if case.norm == "token" else "token"
    of_span, narrow = mean_square(x[..., span], case.norm), x.half().square().double().sqrt()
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
            mean_square(x, other) + eps,
            "other-rows",
            f"the norm's mean is over each {other}, not each {case.norm}",
        ),
        (
            mean_square(narrow, case.norm) + eps,
            "float16-squares",
            "the norm's squares are taken in float16, where they overflow or vanish",
        ),
    ]
    yield from ((x / radicand.sqrt(), weights, key, sentence) for radicand, key, sentence in radicands)
    centred = x - (x.mean((-1, -2), True) if case.norm == "token" else x.mean(-1, True))
    yield norm.normed(centred), weights, "centred", "the norm subtracts the mean"
    yield norm.normed(x * weights), 1.0, "weight-first", "the weight comes before the norm"
    yield x, 1.0, "not-normed", f"{name} is not normed"
    yield x, weights, "only-weighted", f"{name} is weighted, but not normed"
    if case.partial:
        for divisor in (mean, of_span):
            mixed = x.clone()
            mixed[..., span] = (x * weights / (divisor + eps).sqrt())[..., span]
            yield mixed, 1.0, "span-only", "the channels outside the rotated span are not normed"


def _weights(norm: Norm, seen: Observation) -> _Guesses:
    case, name = seen.case, seen.piece.tensor
    normed, own = norm.normed(seen.x), norm.weights(name)
    other = "k" if name == "q" else "q"
    if not isinstance(own, torch.Tensor) or not isinstance(others := norm.weights(other), torch.Tensor):
        return
    if others.shape == own.shape or len(others) > len(own):
        yield normed, others[: len(own)], "other-weight", f"{name} is normed with {other}'s weight"
    yield normed, 1.0, "no-weight", f"{name}'s weight is not applied"
    yield normed, own * own, "weight-twice", f"{name}'s weight is applied twice"
    offset = case.norm_offset
    yield normed, own - offset, "no-offset", f"norm_offset={offset:g} is not added to the weight"
    yield normed, own + 1, "offset", "1 is added to the weight, as with norm_offset=1.0"
    if case.norm == "token":
        yield normed, own[:1], "first-head", "the first head's weights serve every head"


@probe
def _weighted_after_the_rotation(norm: Norm, seen: Observation) -> Explanation | None:
    rotation, weights = seen.operation.rotation, norm.weights(seen.piece.tensor)
    unweighted = norm.weighted(norm.normed(seen.x), 1.0, seen.lenient.contract)
    turned, error = rotation.step(seen.piece, unweighted, seen.lenient)
    assert error is not None
    if not seen.follows(rotation, Bounded(turned * weights, (2 * error * weights).abs())):
        return None
    return Explanation("norm", "weight-last", "the weight is applied after the rotation, not before it")


@probe
def _other_sizes(seen: Observation) -> Explanation | None:
    """A rotation keeps lengths, so the norm is at fault if only the heads' lengths are wrong."""
    if seen.passes_with(weights="ones"):
        return seen.located("norm", "weights", "it is wrong in {where}, but right when every weight is 1")
    if seen.passes_with(head_sizes="even"):
        return seen.located(
            "norm", "sizes", "it is wrong in {where}, but right when all heads are about 1 in size"
        )
    gains = seen.got.norm(dim=-1) / seen.expected.norm(dim=-1)
    usable = gains.isfinite() & seen.wrong.any(-1)
    by_head = gains[..., None]
    rescaled = (seen.got - seen.expected * by_head).abs() <= 3 * seen.allowed * by_head.clamp(min=1)
    if not usable.any() or not rescaled[usable].all():
        return None
    low, high = float(gains[usable].min()), float(gains[usable].max())
    # One factor for all heads may be a wrong magnitude, unless the unrotated channels have it too.
    if high < low * (1 + 2**-7) and not seen.case.partial and seen.operation.rotation.magnitude != 1:
        return None
    span = " to ".join(dict.fromkeys((f"{low:.4g}", f"{high:.4g}")))
    sentence = f"the norm leaves heads of {seen.piece.tensor} at {span} times their right size"
    return Explanation("norm", "lengths", sentence)
