"""A kernel's output against the oracle and the bound."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, get_args

import torch

from rope_bench._cases.case import ITEM_SIZES, Case
from rope_bench._operands.memory import bits
from rope_bench._operands.operand import Piece
from rope_bench._results.records import Worst
from rope_bench._stages.operation import Operation
from rope_bench._stages.stage import Bounded, Contract
from rope_reference import _bound as bound
from rope_reference._bound import Angles, Arithmetic


def looser_contracts(contract: Contract, case: Case) -> list[Contract]:
    """Those that allow more on this case, the tightest first."""
    ladder = get_args(Angles)
    angles = (
        ladder[ladder.index(contract.angles) :]
        if "angles" in (case.source, case.table_of)
        else (contract.angles,)
    )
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
    spoiled: tuple[str, ...] = ()  # the tensors that hold those


class Judge:
    """The pass rule for one case under one contract."""

    def __init__(self, operation: Operation, contract: Contract) -> None:
        self._operation, self._contract = operation, contract

    def compare(self, piece: Piece, x: torch.Tensor, output: torch.Tensor) -> Comparison:
        operation, contract = self._operation, self._contract
        flow, got = [Bounded(x.double())], output.double()
        for stage in operation.stages:
            flow.append(stage.step(piece, flow[-1], contract))
        expected, carried = flow[-1]
        assert carried is not None
        allowed = bound.stored(torch, expected.abs(), carried, operation.case.dtype)
        error = (got - expected).abs_()
        ratio = error / allowed
        if not carried.all():
            # Only the same bits pass; one NaN is as good as another.
            exact, same = carried == 0, (bits(got) == bits(expected)) | (got.isnan() & expected.isnan())
            allowed.masked_fill_(exact, 0.0)
            ratio.masked_fill_(exact, math.inf).masked_fill_(exact & same, 0.0)
        for stage, given in zip(operation.stages, flow, strict=False):
            ratio = stage.tightened(given.value, got, ratio, contract)
        if operation.case.data == "nonfinite":
            error.masked_fill_(ratio == 0, 0.0)
        return Comparison(got, expected, allowed, error, ratio.nan_to_num_(math.inf, math.inf))

    def errors(self, outputs: Mapping[str, torch.Tensor]) -> Errors:
        operation, errors = self._operation, Errors()
        squared_error = squared_size = 0.0
        scale = operation.scale
        for name, output in outputs.items():
            for piece in operation.pieces(name):
                x, got = operation.values(piece), output[piece.index].to(operation.device)
                found = self.compare(piece, x, got)
                error, size = (
                    found.error.nan_to_num(math.inf, math.inf),
                    found.expected.abs().nan_to_num(0, 0),
                )
                ulps = error / bound.ulp(torch, size, operation.case.dtype)
                sums = (error / scale).square().sum(), (size / scale).square().sum()
                figures = torch.stack([error.max(), ulps.max(), found.ratio.max(), *sums]).tolist()
                errors.max_abs_error = max(errors.max_abs_error, figures[0])
                errors.max_ulp = max(errors.max_ulp, figures[1])
                squared_error, squared_size = squared_error + figures[3], squared_size + figures[4]
                if figures[2] > 1:
                    errors.spoiled += (name,) * (name not in errors.spoiled)
                    errors.wrong += int((found.ratio > 1).sum())
                    if figures[2] > errors.bound_ratio:
                        errors.worst = _worst(piece, found)
                errors.bound_ratio = max(errors.bound_ratio, figures[2])
                del found, error, size, ulps
                if operation.case.source == "angles" and operation.case.positions == "upper":
                    errors.precision_ratio = max(
                        errors.precision_ratio or 0.0, self._precision(piece, x, got)
                    )
        errors.nmse = squared_error / squared_size if squared_size else squared_error
        return errors

    def _precision(self, piece: Piece, x: torch.Tensor, got: torch.Tensor) -> float:
        """The bound ratio when an angle may be off by no more than the dtype's own rounding."""
        dtype, inv_freq = self._operation.case.dtype, self._operation.rotation.inv_freq
        floor = bound.angle_error(inv_freq, dtype=dtype, angles="exact", frequencies="given").floor
        strict = self._contract._replace(angle_limit=max(floor, bound.FORMATS[dtype].roundoff))
        return float(Judge(self._operation, strict).compare(piece, x, got).ratio.max())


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
