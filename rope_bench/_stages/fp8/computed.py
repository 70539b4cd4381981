"""The probes for scales that the kernel computes: wrong scales, and codes that were made with other ones."""

from collections.abc import Iterator

import torch

from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.fp8.oracle import Fp8, rounded_to_fp8
from rope_bench._stages.fp8.spec import USUAL_FLOORS
from rope_bench._stages.observation import Observation
from rope_reference._bound import FP8_LARGEST, group_peaks, power_of_two_above

_OTHER_LARGEST = (127.0, 128.0, 224.0, 240.0, 255.0, 256.0, 464.0, 480.0, 512.0, 57344.0, 1.0)
_Guesses = Iterator[tuple[torch.Tensor, str, str]]


class _Groups:
    """The scales and codes of the observed rows, whichever of the two was found wrong."""

    def __init__(self, stage: Fp8, seen: Observation) -> None:
        self.stage, self.seen, self.name = stage, seen, seen.piece.tensor.removesuffix("_scales")
        self.piece, of_scales = (
            seen.piece._replace(tensor=name) for name in (self.name, f"{self.name}_scales")
        )
        stages = seen.operation.stages
        self.y = seen.result_of(stages[stages.index(stage) - 1], self.piece)
        self.group = stage.group(self.y.value.shape[-1])
        self.result = seen.operation.results[of_scales.tensor]
        found = self.result.compare(of_scales, seen.evidence)
        self.got, self.wrong = found.got, found.ratio > 1
        self.judged = ~self.result.unjudged(of_scales) if self.result.unjudged else torch.tensor(True)

    def peaks(self, size: torch.Tensor) -> torch.Tensor:
        found: torch.Tensor = group_peaks(torch, size, self.group)
        return found

    def plain(self, peaks: torch.Tensor) -> torch.Tensor:
        return peaks.clamp(min=self.seen.case.scale_floor) / FP8_LARGEST

    def rounded(self, scales: torch.Tensor) -> torch.Tensor:
        return power_of_two_above(torch, scales) if self.seen.case.scale_rounding != "none" else scales

    def scales_are(self, guess: torch.Tensor) -> bool:
        """A power of two may fall on either side of an edge, so a few may differ."""
        close = torch.isclose(self.got, guess.expand_as(self.got), 2.0**-6, 0) | ~self.judged
        share = float(close.double().mean())
        return bool(close[self.wrong].double().mean() >= 0.9) and share >= 0.9

    def codes_follow(self, scales: torch.Tensor) -> bool:
        due = self.stage.scaled(self.y, 1 / scales.expand_as(self.got).repeat_interleave(self.group, -1))
        found = rounded_to_fp8(due, self.seen.evidence.outputs(self.piece))
        return bool(((found.ratio <= 2) | ~self.judged | ~due.value.isfinite()).all())


def explain_computed(stage: Fp8, seen: Observation) -> Explanation | None:
    groups = _Groups(stage, seen)
    return _other_scales(groups) if groups.wrong.any() else _codes_from_other_scales(groups)


@probe
def _other_scales(groups: _Groups) -> Explanation | None:
    name, wrong = groups.name, groups.got[groups.wrong]
    right = groups.rounded(groups.plain(groups.peaks(groups.y.value.abs())))
    holder = groups.seen.operation.operands[groups.result.holder]
    if wrong.isnan().all() or (
        holder.values and (wrong == holder.values(next(holder.pieces(1))).flatten()[0]).all()
    ):
        some = "" if groups.wrong.all() else "some of "
        return Explanation("scale", "scales-unwritten", f"it never writes {some}{name}_scales")
    for guess, key, sentence in (*_formulas(groups), *_peaks(groups)):
        if groups.scales_are(guess):
            return Explanation("scale", key, sentence)
    if groups.codes_follow(right):
        return Explanation(
            "scale", "stores-others", f"{name} is divided by the right scales, but {name}_scales gets others"
        )
    if groups.codes_follow(groups.got):
        return Explanation(
            "scale", "other-scales", f"{name}_scales is wrong, though the codes of {name} agree with it"
        )
    return None  # a fault of an earlier stage changes both


def _formulas(groups: _Groups) -> _Guesses:
    case, rounded = groups.seen.case, groups.rounded
    peaks, floor = groups.peaks(groups.y.value.abs()), case.scale_floor
    plain = groups.plain(peaks)
    above = power_of_two_above(torch, plain)
    if case.scale_rounding == "none":
        yield above, "rounded", "the scales are rounded up to a power of two"
    else:
        yield plain, "not-rounded", "the scales are not rounded to a power of two"
        yield above.where(above == plain, above / 2), "rounded-down", "the scales are rounded down, not up"
        yield (
            plain.log2().round().exp2(),
            "rounded-to-nearest",
            "the scales are rounded to the nearest power of two, not up",
        )
    yield 1 / rounded(plain), "reciprocal", "it stores 1 ÷ scale, where the scale must restore the values"
    yield rounded(peaks / FP8_LARGEST).where(peaks > 0, 0), "no-floor", "a group's peak has no floor"
    yield (
        rounded((peaks / FP8_LARGEST).clamp(min=floor)),
        "floor-on-scale",
        "the floor is put on the scale, not on the peak",
    )
    yield rounded((peaks + floor) / FP8_LARGEST), "floor-added", "the floor is added to the peak"
    for other in (*USUAL_FLOORS, 1e-5):
        yield (
            rounded(peaks.clamp(min=other) / FP8_LARGEST),
            "other-floor",
            f"the floor is {other:g}, not {floor:g}",
        )
    for largest in _OTHER_LARGEST:
        yield (
            rounded(plain * FP8_LARGEST / largest),
            "other-largest",
            f"the peak is divided by {largest:g}, not by 448",
        )


def _peaks(groups: _Groups) -> _Guesses:
    seen, y = groups.seen, groups.y.value
    case, rotation, size = seen.case, seen.operation.rotation, y.abs()
    guesses = [
        (groups.peaks(y), "signed", "a group's peak is its largest value, not its largest size"),
        (size.amax(-1, True), "per-head", "one scale serves a whole head"),
        (size.amax((-1, -2), True), "per-token", "one scale serves all heads of a token"),
        (size.amax(), "per-tensor", "one scale serves the whole tensor"),
        (groups.peaks(size)[..., :1], "first-group", "the first group's scale serves the whole head"),
        (
            size.unflatten(-1, (groups.group, -1)).amax(-2),
            "strided",
            "a group's channels are not taken side by side",
        ),
        (
            groups.peaks(seen.evidence.inputs(groups.piece).double().abs()),
            "of-input",
            "the peaks are those of the input",
        ),
    ]
    if groups.name != "v":
        stages = seen.operation.stages
        if place := stages.index(rotation):
            unrotated = groups.peaks(seen.result_of(stages[place - 1], groups.piece).value.abs())
            guesses.append((unrotated, "unrotated", "the peaks are taken before the rotation"))
        span = torch.zeros_like(size)
        channels = slice(case.rotary_start, case.rotary_start + case.rotary_dim)
        span[..., channels] = size[..., channels]
        guesses.append((groups.peaks(span), "of-span", "the peaks are those of the rotated span alone"))
    yield from ((groups.rounded(groups.plain(peaks)), key, sentence) for peaks, key, sentence in guesses)


@probe
def _codes_from_other_scales(groups: _Groups) -> Explanation | None:
    name, got = groups.name, groups.got
    guesses = [
        (1 / got, "inverted", f"{name} is multiplied by its scales, not divided"),
        (torch.ones_like(got), "unscaled", f"{name}'s scales are not applied"),
        (
            groups.plain(groups.peaks(groups.y.value.abs())),
            "unrounded",
            f"{name} is divided by its scales before they are rounded",
        ),
        (got[..., :1], "first-group", f"the first group's scale is applied to a whole head of {name}"),
        (
            got.amax(-1, True),
            "per-head",
            f"the largest scale of a head is applied to all of its groups in {name}",
        ),
    ]
    for scales, key, sentence in guesses:
        if not torch.allclose(scales.expand_as(got), got, 2.0**-6, 0) and groups.codes_follow(scales):
            return Explanation("scale", key, sentence)
    return None
