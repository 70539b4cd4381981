"""Wrong scales and wrong casts, each tried in the oracle against what the kernel gave."""

from collections.abc import Iterator

import torch

from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.fp8.computed import explain_computed
from rope_bench._stages.fp8.oracle import Fp8
from rope_bench._stages.observation import Observation, Probes
from rope_reference._bound import FORMATS, FP8, FP8_LARGEST

_SMALLEST_NORMAL = 2.0 ** FORMATS[FP8].min_exponent


def _explain(stage: Fp8, seen: Observation) -> Explanation | None:
    if seen.meets or not (stage in seen.result.path or seen.result.maker):
        return None
    if seen.piece.tensor not in stage.scales:
        return explain_computed(stage, seen) or (None if seen.result.maker else _other_cast(stage, seen))
    if found := _other_scale(stage, seen) or _other_cast(stage, seen):
        return found
    if seen.passes_with(fp8_range="unit"):
        return seen.located("scale", "scales", "it is wrong in {where}, but right when every scale is 1")
    return None


PROBES = Probes(_explain)


@probe
def _other_scale(stage: Fp8, seen: Observation) -> Explanation | None:
    given = seen.given_to(stage)
    for gain, key, sentence in _wrong_gains(stage, seen):
        if seen.follows(stage, stage.scaled(given, gain)):
            return Explanation("scale", key, sentence)
    return None


def _wrong_gains(stage: Fp8, seen: Observation) -> Iterator[tuple[torch.Tensor | float, str, str]]:
    given = seen.given_to(stage)
    name, gain = seen.piece.tensor, stage.gain(seen.piece, given, seen.evidence)
    done, undone = ("multiplied", "divided") if seen.case.scale == "multiply" else ("divided", "multiplied")
    for other in (other for other in stage.scales if other != name):
        of_other = stage.gain(seen.piece._replace(tensor=other), given, seen.evidence)
        yield of_other, "other-scale", f"{name} is {done} by {other}'s scale"
    yield 1 / gain, "inverted", f"{name} is {undone} by its scale, not {done}"
    yield 1.0, "unscaled", f"{name}'s scale is not applied"
    yield gain**2, "scaled-twice", f"{name}'s scale is applied twice"
    yield gain * 2, "doubled", f"{name} is stored 2 times too large"
    yield gain / 2, "halved", f"{name} is stored 2 times too small"


@probe
def _other_cast(stage: Fp8, seen: Observation) -> Explanation | None:
    def cast(key: str, words: str) -> Explanation:
        return Explanation("scale", key, f"the cast of {seen.piece.tensor} to fp8 {words}")

    due, got = seen.result_of(stage, seen.piece).value[seen.wrong], seen.output.double()[seen.wrong]
    if (due.abs() > FP8_LARGEST).all() and got.isnan().all():
        return cast("overflows", "gives NaN for what is too large, where it must saturate at 448")
    limit = float(seen.output.double().abs().max())
    if limit < FP8_LARGEST and (got == limit * due.sign()).all() and (due.abs() > limit).all():
        return cast("saturates-early", f"saturates at {limit:g}, not at 448")
    if (due.abs() < _SMALLEST_NORMAL).all() and (got == 0).all():
        return cast("flushes", "flushes subnormals to zero")
    # One step is at most an eighth of a value, or of the smallest normal one.
    if not ((got - due).abs() <= due.abs().clamp(min=_SMALLEST_NORMAL) / 8).all():
        return None
    if (got.abs() < due.abs()).all():
        return cast("truncates", "cuts off toward zero, where it must round to the nearest")
    # A slight fault of an earlier stage looks the same, but would also show in a result that is not fp8.
    return cast("not-nearest", "does not always give the nearest value") if seen.piece.tensor == "v" else None
