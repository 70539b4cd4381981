"""The probes for a norm's backward pass."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from rope_bench._operands.operand import Piece
from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.norm.oracle import NormBackward
from rope_bench._stages.observation import Observation
from rope_bench._stages.rotation.probes.formula import other_formula
from rope_bench._stages.rotation.probes.pairs import Pairs
from rope_bench._stages.stage import Bounded

_Guesses = Iterator[tuple[torch.Tensor, str, str]]


def explain_backward(norm: NormBackward, seen: Observation) -> Explanation | None:
    if seen.case.weights == "some-zeros" and seen.passes_with(weights="random"):
        return Explanation("norm", "zero-weight", "the norm's backward pass is wrong when a weight is 0")
    if seen.result.maker:
        name = seen.result.name.removesuffix("_grad")
        rest = f"{name} gets a wrong gradient, though {name[0]} gets the right one"
        return _other_sum(norm, seen, name) or Explanation("norm", "wrong-sum", rest)
    return _other_gradient(norm, seen) or _by_elimination(seen)


@probe
def _other_gradient(norm: NormBackward, seen: Observation) -> Explanation | None:
    given = seen.given_to(norm)
    right = norm.step(seen.piece, given, seen.lenient)
    assert right.error is not None
    for value, key, words in _gradients(norm, seen, given.value):
        error = right.error + 4 * torch.finfo(seen.input.dtype).eps * value.abs().amax(-1, keepdim=True)
        if seen.follows(norm, Bounded(value, error)):
            return Explanation("norm", key, f"the norm's backward pass {words}")
    return None


def _gradients(norm: NormBackward, seen: Observation, g: torch.Tensor) -> _Guesses:
    case, name, formula = seen.case, seen.piece.tensor, norm.formula(seen.contract)
    x, weights = norm.forward_input(seen.piece, seen.evidence).value, norm.weights(name)
    normed, z, back = formula.normed(torch, x), g * weights, formula.input_gradient
    r, hat, width = normed.reciprocal, normed.value, formula.width(x)
    right, along = back(normed, z), hat * formula.mean(z * hat)
    yield r * z, "constant-root", "takes the norm's statistics for constants"
    yield right + r * along, "no-projection", "leaves out the term x̂·mean(z·x̂)"
    yield right + 2 * r * along, "projection-added", "adds the term x̂·mean(z·x̂), where it must subtract it"
    yield right + (1 - width) * r * along, "summed", "takes the sum of z·x̂, not its mean"
    yield (
        right + r * (along - hat * formula.mean(g * hat)),
        "unweighted-mean",
        "leaves the weight out of the mean",
    )
    yield right / r, "no-root", "does not divide by the root"
    yield back(normed._replace(value=x), z), "raw-input", "uses x in place of x̂"
    yield g, "skipped", "hands the gradient on as it is"
    yield back(normed, g), "no-weight", "does not apply the weight"
    yield back(normed, g) * weights, "weight-last", "applies the weight last"
    yield (
        back(normed, g * (weights - case.norm_offset)),
        "no-offset",
        "does not add norm_offset to the weight",
    )
    if (others := norm.weights("k" if name == "q" else "q")).shape == weights.shape:
        yield back(normed, g * others), "other-weight", "uses the other tensor's weight"
    if case.centred:
        yield right + r * formula.mean(z), "mean-kept", "does not subtract the gradient's mean"
    for key, words, other in (
        ("no-eps", "leaves out eps", replace(formula, eps=1e-30)),
        ("centring", "is that of the other kind of norm", replace(formula, centred=not case.centred)),
        (
            "other-rows",
            "takes its means over other rows",
            replace(formula, over="head" if case.norm == "token" else "token"),
        ),
    ):
        yield other.input_gradient(other.normed(torch, x), z), key, words


@probe
def _by_elimination(seen: Observation) -> Explanation | None:
    """The rotation's probes know what its own backward pass can do wrong."""
    if not seen.got[seen.wrong].isfinite().all() or other_formula(Pairs(seen)):
        return None
    # Before the rotation, a weight's gradient is made from the rotation's.
    shows_rotation = seen.case.norm_place == "before" and seen.case.weights != "none"
    rotation_is_right = shows_rotation and f"{seen.piece.tensor}_weight_grad" not in seen.wrong_results
    if not rotation_is_right and (
        seen.passes_with(positions="sequence") or seen.passes_with(sections="none")
    ):
        return None
    return seen.located("norm", "wrong-gradient", "the backward pass of its norm is wrong in {where}")


@probe
def _other_sum(norm: NormBackward, seen: Observation, name: str) -> Explanation | None:
    if seen.got.isnan().all():
        return Explanation(
            "norm", "unwritten", f"it never writes the gradient of {name}, or adds to what was there"
        )
    if not seen.got.any():
        return Explanation("norm", "zero", f"{name} gets no gradient")
    pieces = list(seen.operation.pieces(name[0]))
    guesses = _terms(norm, seen, name, pieces[0]) if len(pieces) == 1 else iter(())
    for terms, key, words in guesses:
        guess = terms.flatten(0, 1 if seen.case.norm == "token" else 2).sum(0).flatten()
        slack = 2 * seen.allowed + 2.0**-6 * guess.abs().amax()
        if ((seen.got - guess).abs() <= slack).all() and ((seen.got - seen.expected).abs() > slack).any():
            return Explanation("norm", key, f"the gradient of {name} {words}")
    if ((seen.got - seen.expected).abs() <= 2.0**-5 * seen.expected.abs().amax()).all():
        return Explanation(
            "norm", "narrow-sum", f"the gradient of {name} is a little off, as if summed in 16 bits"
        )
    return None


def _terms(norm: NormBackward, seen: Observation, name: str, piece: Piece) -> _Guesses:
    stages, raw = seen.operation.stages, seen.evidence.inputs(piece).double()
    g = seen.result_of(stages[stages.index(norm) - 1], piece).value if stages.index(norm) else raw
    hat = norm.normed(piece, seen.evidence).value if name.endswith("weight") else 1.0
    right, weights = g * hat, norm.weights(piece.tensor)
    yield raw * hat, "unrotated", "is made from the incoming gradient, which is not yet turned back"
    yield g * norm.forward_input(piece, seen.evidence).value, "raw-input", "is made from x, not from x̂"
    yield right * weights, "weighted", "is multiplied by the weight"
    yield -right, "negated", "has the wrong sign"
    yield 2 * right, "doubled", "is 2 times too large"
    yield right / (right.numel() / seen.got.numel()), "mean", "is a mean, not a sum"
    for axis, noun in enumerate(("batch row", "token", "head")[: 2 if seen.case.norm == "token" else 3]):
        size = right.shape[axis]
        yield right.narrow(axis, 0, 1), f"first-{axis}", f"counts only the first {noun}"
        yield right.narrow(axis, size - 1, 1), f"last-{axis}", f"counts only the last {noun}"
        yield right.narrow(axis, 0, size - 1), f"not-last-{axis}", f"leaves out the last {noun}"
