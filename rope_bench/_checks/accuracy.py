"""A kernel's output against the oracle and the bound."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, get_args

import torch

from rope_bench._cases.case import ITEM_SIZES, Case, table_dtype
from rope_bench._inputs.memory import bits
from rope_bench._inputs.problem import Piece, Problem
from rope_bench._results.records import Worst
from rope_reference import _bound as bound
from rope_reference._bound import Angles, Arithmetic, Frequencies

_BLENDED = ("yarn", "llama3")


class Contract(NamedTuple):
    arithmetic: Arithmetic
    angles: Angles
    frequencies: Frequencies


def looser_contracts(contract: Contract, case: Case) -> list[Contract]:
    """Those that allow more on this case, the tightest first."""
    ladder = get_args(Angles)
    angles = ladder[ladder.index(contract.angles) :] if case.source == "angles" else (contract.angles,)
    arithmetic: list[Arithmetic] = [contract.arithmetic]
    if contract.arithmetic == "wide" and ITEM_SIZES[case.dtype] == 2:
        arithmetic.append("native")
    return [Contract(a, b, contract.frequencies) for a in arithmetic for b in angles][1:]


class Comparison(NamedTuple):
    """float64 tensors of a piece's shape."""

    got: torch.Tensor
    expected: torch.Tensor
    allowed: torch.Tensor
    error: torch.Tensor
    ratio: torch.Tensor  # error ÷ allowed, and infinite for any other kind of miss


@dataclass
class Errors:
    max_abs_error: float = 0.0
    max_ulp: float = 0.0
    nmse: float = 0.0
    bound_ratio: float = 0.0
    precision_ratio: float | None = None  # against angles as good as the dtype
    worst: Worst | None = None  # only where the bound is broken
    wrong: int = 0


class Judge:
    """The pass rule for one case under one contract."""

    def __init__(self, problem: Problem, contract: Contract, arithmetic_dtype: str | None = None) -> None:
        case = problem.case
        self._problem, self._contract, self._makes_angles = problem, contract, case.source == "angles"
        self._rounding = bound.Rounding(
            dtype=case.dtype,
            arithmetic=arithmetic_dtype or bound.arithmetic_dtype(case.dtype, contract.arithmetic),
            table_dtype=None if self._makes_angles else table_dtype(case),
            magnitude=problem.magnitude,
        )

    def _angle_error(self, piece: Piece) -> torch.Tensor | float:
        if not self._makes_angles:
            return 0.0
        problem, frequencies = self._problem, self._contract.frequencies
        if frequencies == "scaled" and problem.case.scaling == "none":
            frequencies = "made"
        floor, *per_pair = bound.angle_error(
            problem.inv_freq,
            dtype=problem.case.dtype,
            angles=self._contract.angles,
            frequencies=frequencies,
            blended=frequencies == "scaled" and problem.case.scaling in _BLENDED,
        )
        model = bound.AngleError(floor, *(torch.from_numpy(part).to(problem.device) for part in per_pair))
        error: torch.Tensor = model.at(problem.pair_positions(piece).double())
        return error

    def compare(self, piece: Piece, x: torch.Tensor, output: torch.Tensor) -> Comparison:
        return self._compare(piece, x, output, self._angle_error(piece))

    def _compare(
        self, piece: Piece, x: torch.Tensor, output: torch.Tensor, angle_error: torch.Tensor | float
    ) -> Comparison:
        problem = self._problem
        expected, got = x.to(torch.float64, copy=True), output.double()
        u, v = (expected[..., channels].clone() for channels in problem.reads)
        first, second = ((..., channels) for channels in problem.writes)
        factors = problem.factors(piece)
        expected[first], expected[second] = factors.turn(u, v)
        allowed = torch.zeros_like(expected)
        allowed[first], allowed[second] = self._rounding.element_bounds(torch, u, v, factors, angle_error)
        error = (got - expected).abs()
        # Outside the span only the same bits pass; one NaN is as good as another.
        ratio = torch.where((bits(x) == bits(output)) | (x.isnan() & output.isnan()), 0.0, math.inf).double()
        ratio[first], ratio[second] = error[first] / allowed[first], error[second] / allowed[second]
        if self._makes_angles and self._contract.angles != "exact":
            # A loose angle would let any short vector pass, so the pair's length is held as well.
            length_error = (
                torch.hypot(got[first], got[second]) - problem.magnitude * torch.hypot(u, v)
            ).abs()
            length_ratio = length_error / self._rounding.length_bound(torch, u, v)
            for part in (first, second):
                ratio[part] = torch.maximum(ratio[part], length_ratio)
        if problem.case.data == "nonfinite":
            # A NaN or an infinity must show in its own pair; which output it spoils is left open.
            spoiled, vanished = ~(u.isfinite() & v.isfinite()), got[first].isfinite() & got[second].isfinite()
            for part in (first, second):
                ratio[part] = torch.where(spoiled, torch.where(vanished, math.inf, 0.0), ratio[part])
            error = error.masked_fill(ratio == 0, 0.0)
        return Comparison(got, expected, allowed, error, ratio.nan_to_num(math.inf, math.inf))

    def errors(self, outputs: Mapping[str, torch.Tensor]) -> Errors:
        problem, errors = self._problem, Errors()
        squared_error = squared_size = 0.0
        scale = problem.scale
        for name, output in outputs.items():
            for piece in problem.pieces(name):
                x, got = problem.values(piece), output[piece.index].to(problem.device)
                found = self.compare(piece, x, got)
                error, size = (
                    found.error.nan_to_num(math.inf, math.inf),
                    found.expected.abs().nan_to_num(0, 0),
                )
                ulps = error / bound.ulp(torch, size, problem.case.dtype)
                sums = (error / scale).square().sum(), (size / scale).square().sum()
                figures = torch.stack([error.max(), ulps.max(), found.ratio.max(), *sums]).tolist()
                errors.max_abs_error = max(errors.max_abs_error, figures[0])
                errors.max_ulp = max(errors.max_ulp, figures[1])
                squared_error, squared_size = squared_error + figures[3], squared_size + figures[4]
                if figures[2] > 1:
                    errors.wrong += int((found.ratio > 1).sum())
                    if figures[2] > errors.bound_ratio:
                        errors.worst = _worst(piece, found)
                errors.bound_ratio = max(errors.bound_ratio, figures[2])
                del found, error, size, ulps
                if self._makes_angles and problem.case.positions == "upper":
                    errors.precision_ratio = max(
                        errors.precision_ratio or 0.0, self._precision(piece, x, got)
                    )
        errors.nmse = squared_error / squared_size if squared_size else squared_error
        return errors

    def _precision(self, piece: Piece, x: torch.Tensor, got: torch.Tensor) -> float:
        """The bound ratio when an angle may be off by no more than the dtype's own rounding."""
        dtype = self._problem.case.dtype
        floor = bound.angle_error(
            self._problem.inv_freq, dtype=dtype, angles="exact", frequencies="given"
        ).floor
        return float(self._compare(piece, x, got, max(floor, bound.FORMATS[dtype].roundoff)).ratio.max())


def _worst(piece: Piece, found: Comparison) -> Worst:
    at = tuple(int(i) for i in torch.unravel_index(found.ratio.argmax(), found.ratio.shape))
    starts = (*(part.start for part in piece.index), 0)
    return Worst(
        tensor=piece.tensor,
        index=tuple(start + i for start, i in zip(starts, at, strict=True)),
        got=f"{float(found.got[at]):.9g}",
        expected=f"{float(found.expected[at]):.9g}",
        bound=f"{float(found.allowed[at]):.2g}",
    )
