"""The scales, the step of the oracle, and the rule for a result in fp8."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial

import torch

from rope_bench._operands.layouts import dense
from rope_bench._operands.operand import Operand, Piece, Role, constant
from rope_bench._stages.fp8.spec import alone_at_1
from rope_bench._stages.stage import Bounded, Comparison, Evidence, Result, Stage
from rope_reference import _bound as bound
from rope_reference._bound import FP8, FP8_LARGEST

# What values of about 1 are multiplied by: fp8 saturates at 448, and is subnormal below 1/64.
_GAINS = {"middle": 11.0, "saturating": 310.0, "subnormal": 0.013}
_REWRITTEN = 0.37
_APART = {"q": 1.0, "k": 0.61, "v": 1.57}
# For scales that the kernel computes: of each group in turn, down to below any floor.
_GROUP_SIZES = (1.0, 0.02, 0.0, 300.0, 3e-6, 17.0, 2e-13)
_LARGEST_INPUT = 2.0**14  # a rotated pair stays finite in float16
_LOG2_ERROR = 2.0**-18  # as a share of a scale: what a float32 logarithm may lose


def rounded_to_fp8(due: Bounded, output: torch.Tensor) -> Comparison:
    """It passes if some value within the bound rounds to it."""
    assert due.error is not None
    got, expected = output.double(), due.value.clamp(-FP8_LARGEST, FP8_LARGEST)
    allowed = bound.stored(torch, expected.abs(), due.error, FP8)
    return Comparison(
        got, expected, allowed, (got - expected).abs_(), bound.fp8_gap(torch, due.value, got) / due.error
    )


def _rounded_up(due: Bounded, output: torch.Tensor) -> Comparison:
    """It passes if it is the power of two above some value within the bound."""
    assert due.error is not None
    ends = (due.value - due.error) * (1 - _LOG2_ERROR), due.value, (due.value + due.error) * (1 + _LOG2_ERROR)
    (low, expected, high), got = (bound.power_of_two_above(torch, end) for end in ends), output.double()
    nearest = bound.power_of_two_above(torch, got.clamp(low, high))
    allowed = expected * bound.FORMATS["float32"].roundoff / 4
    return Comparison(
        got,
        nearest.where(got == nearest, expected),
        allowed,
        (got - nearest).abs(),
        (got - nearest).abs() / allowed,
    )


class Fp8(Stage):
    name = "fp8"
    casts = True
    follows = ("weights",)

    @cached_property
    def scales(self) -> dict[str, float]:
        """Those that the kernel is given, as float32 holds them."""
        case = self.case
        apart = _APART | {"v": _APART["k"]} if case.kv_scales == "shared" else _APART
        usual = _GAINS.get(case.fp8_range, _GAINS["middle"])
        at_1 = case.fp8 if case.fp8_range == "unit" else alone_at_1(case.fp8_range)
        gains = {
            name: 1.0 if name in at_1 else usual * apart[name]
            for name in case.fp8
            if name not in case.computed_scales
        }
        gains = {name: gain * _REWRITTEN**self.draw.weights for name, gain in gains.items()}
        power = 1 if case.scale == "multiply" else -1
        return {name: float(torch.tensor(gain**power, dtype=torch.float32)) for name, gain in gains.items()}

    @property
    def computed(self) -> list[str]:
        return [name for name in "qkv" if name in self.case.computed_scales]

    def group(self, width: int) -> int:
        return self.case.group or width

    def gain(self, piece: Piece, given: Bounded, evidence: Evidence) -> torch.Tensor | float:
        """The codes are held against the kernel's own scales, which are a result of their own."""
        if piece.tensor in self.scales:
            return float(self.scales[piece.tensor] ** (1 if self.case.scale == "multiply" else -1))
        own = evidence.outputs(piece._replace(tensor=f"{piece.tensor}_scales")).double()
        group = self.group(given.value.shape[-1])
        if not (usable := own.isfinite() & (own > 0)).all():
            # Such a scale fails by itself, and no code can follow from it.
            peaks = given.value.abs().unflatten(-1, (-1, group)).amax(-1).clamp(min=self.case.scale_floor)
            own = own.where(usable, peaks / FP8_LARGEST)
        return 1 / own.repeat_interleave(group, -1)

    def operands(self, earlier: Mapping[str, Operand]) -> Iterator[Operand]:
        yield from self._scale_operands
        for out in (earlier[f"{name}_out"] for name in self.case.fp8 if f"{name}_out" in earlier):
            yield replace(out, dtype=torch.float8_e4m3fn, placement=dense(out.placement.shape), buffer="")
        for x in (earlier[name] for name in self.computed):
            *rows, width = x.placement.shape
            view = dense((*rows, width // self.group(width)))
            scales = Operand(
                f"{x.name}_scales", Role.WRITTEN, torch.float32, view, None, partial(math.prod, view.shape)
            )
            yield replace(scales, beside=x.name, like_q=True)
        # With a scale of 1, only the inputs can reach the ends of fp8's range. A norm sizes its own.
        for name in (*self.computed, *alone_at_1(self.case.fp8_range)):
            if name == "v" or self.case.norm == "none":
                yield replace(earlier[name], values=partial(self._sized, earlier[name]))

    def _sized(self, plain: Operand, piece: Piece) -> torch.Tensor:
        assert plain.values is not None
        x, (_, seq, heads, width) = plain.values(piece), plain.placement.shape
        b, s, h = (torch.arange(part.start, part.stop, device=self.device) for part in piece.index)
        token = (
            b[:, None, None] * seq + (torch.zeros_like(s) if self.case.layout == "expanded" else s)[:, None]
        )
        row = (token * heads + h)[..., None]
        # A rotation mixes a head's groups, so in every other head they are all of one size.
        groups = torch.arange(width // self.group(width), device=self.device) * (row % 2)
        sizes = torch.tensor(_GROUP_SIZES, device=self.device)[(row + groups) % len(_GROUP_SIZES)]
        sized: torch.Tensor = x.unflatten(-1, (-1, self.group(width))) * sizes[..., None]
        return sized.flatten(-2).clamp_(-_LARGEST_INPUT, _LARGEST_INPUT).to(x.dtype)

    @cached_property
    def _scale_operands(self) -> list[Operand]:
        tensors = {name: torch.tensor([scale], dtype=torch.float32) for name, scale in self.scales.items()}
        return [
            constant(f"{name}_scale", x.dtype, (1,), partial(x.to, self.device), x.numel, "weights")
            for name, x in tensors.items()
        ]

    def results(self, earlier: Mapping[str, Result]) -> Iterator[Result]:
        for name in self.case.fp8:
            yield replace(earlier[name].through(self), rule=rounded_to_fp8)
        for y in (earlier[name] for name in self.computed):
            name, group = f"{y.name}_scales", self.group(y.shape[-1])
            scales = Result(
                name, name, (*y.shape[:-1], y.shape[-1] // group), start=partial(self._due_scales, y)
            )
            scales = replace(scales, maker=self, made_from=group, least_piece=y.least_piece // group)
            yield replace(scales, rule=_rounded_up) if self.case.scale_rounding == "power-of-two" else scales

    def _due_scales(self, y: Result, piece: Piece, evidence: Evidence) -> Bounded:
        value, error = y.expected(piece._replace(tensor=y.name), evidence)
        carried, case = 0.0 if error is None else error, self.case
        low, high = bound.scale_interval(
            torch, value.abs(), carried, self.group(y.shape[-1]), case.scale_floor, case.dtype
        )
        return Bounded((low + high) / 2, (high - low) / 2)

    def step(self, piece: Piece, given: Bounded, evidence: Evidence) -> Bounded:
        return self.scaled(given, self.gain(piece, given, evidence))

    def scaled(self, given: Bounded, gain: torch.Tensor | float) -> Bounded:
        carried = 0.0 if given.error is None else given.error
        return Bounded(
            given.value * gain, bound.scaled_error(torch, given.value.abs(), carried, gain, self.case.dtype)
        )


STAGE = Fp8
