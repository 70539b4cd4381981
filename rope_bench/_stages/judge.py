"""A call's outputs against the oracle and the bound. It calls no kernel, so they may come from anywhere."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from rope_bench._cases.case import Case, stages_of
from rope_bench._operands.operand import Piece
from rope_bench._results.records import Worst
from rope_bench._stages.operation import Operation
from rope_bench._stages.specs import ROTATION
from rope_bench._stages.stage import Comparison, Contract, Evidence, dtype_name
from rope_reference._bound import FORMATS, binade


@dataclass
class Errors:
    max_abs_error: float = 0.0
    max_ulp: float = 0.0
    nmse: float = 0.0
    bound_ratio: float = 0.0
    precision_ratio: float | None = None  # against angles as good as the dtype
    worst: Worst | None = None  # only where the bound is broken
    clearest: Worst | None = None  # the same, but in the wrong result that a diagnosis can read best
    wrong: int = 0
    wrong_results: tuple[str, ...] = ()


def judge(
    operation: Operation, evidence: Evidence, watch: Callable[[Piece, Comparison], None] | None = None
) -> Errors:
    case, scale, errors = operation.case, operation.scale, Errors()
    squared_error = squared_size = 0.0
    clarity = (False, False, False, 0.0)
    for name, result in operation.results.items():
        dtype = operation.operands[result.holder].dtype
        for piece in operation.pieces(name):
            found = result.compare(piece, evidence)
            if watch:
                watch(piece, found)
            if case.data == "nonfinite":
                found.error.masked_fill_(found.ratio == 0, 0.0)  # a NaN where one is due
            figures = _figures(found, dtype, scale)
            if not all(map(math.isfinite, figures)):
                found.error.nan_to_num_(math.inf, math.inf)
                figures = _figures(found._replace(expected=found.expected.nan_to_num(0, 0, 0)), dtype, scale)
            # A right scale or sum has a size of its own, which would drown the figures of q and k.
            if not result.maker or figures[2] > 1:
                errors.max_abs_error = max(errors.max_abs_error, figures[0])
                errors.max_ulp = max(errors.max_ulp, figures[1])
                squared_error, squared_size = squared_error + figures[3], squared_size + figures[4]
            if (ratio := figures[2]) > 1:
                errors.wrong_results = tuple(dict.fromkeys((*errors.wrong_results, name)))
                errors.wrong += int((found.ratio > 1).sum())
                if ratio > errors.bound_ratio:
                    errors.worst = worst_of(piece, found)
                rank = (result.maker is None, not result.indirect, dtype.itemsize > 1, ratio)
                if rank > clarity:
                    errors.clearest, clarity = worst_of(piece, found), rank
            errors.bound_ratio = max(errors.bound_ratio, ratio)
    errors.nmse = squared_error / squared_size if squared_size else squared_error
    if (case.source, case.positions) == ("angles", "upper") and not any(s.casts_to for s in stages_of(case)):
        errors.precision_ratio = _precision_ratio(operation, evidence)
    return errors


def _figures(found: Comparison, dtype: torch.dtype, scale: float) -> list[float]:
    """The largest error, in ulps too, the largest ratio, and the two sums of nmse."""
    sums = _sum_of_squares(found.error, scale), _sum_of_squares(found.expected, scale)
    power = binade(torch, found.expected, dtype_name(dtype))
    ulps = torch.div(found.error, power, out=power).amax() / (2 * FORMATS[dtype_name(dtype)].roundoff)
    return torch.stack([found.error.amax(), ulps, found.ratio.amax(), *sums]).tolist()


def _sum_of_squares(x: torch.Tensor, scale: float) -> torch.Tensor:
    flat = (x if scale == 1 else x / scale).flatten()
    return flat.dot(flat)


def _precision_ratio(operation: Operation, evidence: Evidence) -> float | None:
    strict = evidence._replace(contract=operation.rotation.with_best_angles(evidence.contract))
    pieces = (piece for name in operation.results for piece in operation.pieces(name))
    return max(
        (float(operation.results[p.tensor].compare(p, strict).ratio.max()) for p in pieces), default=None
    )


def tightest_met(operation: Operation, evidence: Evidence) -> Contract | None:
    """Of the contracts that allow more on this case than the evidence's own, the first that it meets."""
    looser = _contracts_from(evidence.contract, operation.case)[1:]
    return next((c for c in looser if not judge(operation, evidence._replace(contract=c)).worst), None)


def _contracts_from(contract: Contract, case: Case) -> list[Contract]:
    # An optional stage's terms are loosened before the rotation's.
    specs = sorted(stages_of(case), key=lambda spec: spec is not ROTATION)
    ladders = {term: values for spec in specs for term, values in spec.ladders(case).items()}
    steps = (values[values.index(getattr(contract, term)) :] for term, values in ladders.items())
    chosen = (dict(zip(ladders, values, strict=True)) for values in itertools.product(*steps))
    return [replace(contract, **terms) for terms in chosen]  # type: ignore[arg-type]


def worst_of(piece: Piece, found: Comparison) -> Worst:
    # torch's own unravel_index imports sympy, which takes longer than most diagnoses.
    at = tuple(map(int, np.unravel_index(int(found.ratio.argmax()), found.ratio.shape)))
    starts = (*(part.start for part in piece.index), 0)
    return Worst(
        tensor=piece.tensor,
        index=tuple(start + i for start, i in zip(starts, at, strict=True)),
        got=f"{float(found.got[at]):.9g}",
        expected=f"{float(found.expected[at]):.9g}",
        bound=f"{float(found.allowed[at]):.2g}",
    )
