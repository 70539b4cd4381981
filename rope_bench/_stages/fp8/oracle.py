"""The scales, the step of the oracle, and the rule for a result in fp8."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial

import torch

from rope_bench._operands.layouts import dense
from rope_bench._operands.operand import Operand, Piece, constant
from rope_bench._stages.stage import Bounded, Comparison, Evidence, Result, Stage
from rope_reference._bound import FP8, FP8_LARGEST, fp8_gap, scaled_error, stored

# What values of about 1 are multiplied by: fp8 saturates at 448, and is subnormal below 1/64.
_GAINS = {"middle": 11.0, "saturating": 310.0, "subnormal": 0.013}
_REWRITTEN = 0.37
_APART = {"q": 1.0, "k": 0.61, "v": 1.57}


def rounded_to_fp8(due: Bounded, output: torch.Tensor) -> Comparison:
    """It passes if some value within the bound rounds to it."""
    assert due.error is not None
    got, expected = output.double(), due.value.clamp(-FP8_LARGEST, FP8_LARGEST)
    allowed = stored(torch, expected.abs(), due.error, FP8)
    return Comparison(
        got, expected, allowed, (got - expected).abs_(), fp8_gap(torch, due.value, got) / due.error
    )


class Fp8(Stage):
    name = "fp8"
    casts = True
    follows = ("weights",)

    @cached_property
    def scales(self) -> dict[str, float]:
        """As float32 holds them."""
        case = self.case
        apart = _APART | {"v": _APART["k"]} if case.kv_scales == "shared" else _APART
        gains = {
            name: 1.0 if case.fp8_range == "unit" else _GAINS[case.fp8_range] * apart[name]
            for name in case.fp8
        }
        gains = {name: gain * _REWRITTEN**self.draw.weights for name, gain in gains.items()}
        power = 1 if case.scale == "multiply" else -1
        return {name: float(torch.tensor(gain**power, dtype=torch.float32)) for name, gain in gains.items()}

    def gain(self, piece: Piece, given: Bounded, evidence: Evidence) -> float:
        return self.scales[piece.tensor] ** (1 if self.case.scale == "multiply" else -1)

    def operands(self, earlier: Mapping[str, Operand]) -> Iterator[Operand]:
        yield from self._scale_operands
        for out in (earlier[f"{name}_out"] for name in self.scales if f"{name}_out" in earlier):
            yield replace(out, dtype=torch.float8_e4m3fn, placement=dense(out.placement.shape), buffer="")

    @cached_property
    def _scale_operands(self) -> list[Operand]:
        tensors = {name: torch.tensor([scale], dtype=torch.float32) for name, scale in self.scales.items()}
        return [
            constant(f"{name}_scale", x.dtype, (1,), partial(x.to, self.device), x.numel, "weights")
            for name, x in tensors.items()
        ]

    def results(self, earlier: Mapping[str, Result]) -> Iterator[Result]:
        for name in self.scales:
            yield replace(earlier[name].through(self), rule=rounded_to_fp8)

    def step(self, piece: Piece, given: Bounded, evidence: Evidence) -> Bounded:
        return self.scaled(given, self.gain(piece, given, evidence))

    def scaled(self, given: Bounded, gain: float) -> Bounded:
        carried = 0.0 if given.error is None else given.error
        return Bounded(
            given.value * gain, scaled_error(torch, given.value.abs(), carried, gain, self.case.dtype)
        )


STAGE = Fp8
