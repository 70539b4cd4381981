"""The rotation's step of the oracle, and its part of the pass rule."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch

from rope_bench._cases.case import ROW_TABLES, Case, table_dtype
from rope_bench._devices.device import Device
from rope_bench._operands.operand import Operand, Piece
from rope_bench._stages.rotation.factors import FactorSource
from rope_bench._stages.stage import Bounded, Contract, Draw, Evidence, Stage
from rope_reference import _bound as bound
from rope_reference._pairs import pair_channels

_BLENDED = ("yarn", "llama3")


class Rotation(FactorSource, Stage):
    name = "rotation"
    follows = ("positions", "tables")

    def __init__(self, case: Case, device: Device, draw: Draw) -> None:
        super().__init__(case, device, draw)
        # A backward case is the transposed rotation of a gradient, so its pairings change places.
        pairings = (case.pairing, case.output_pairing)[:: -1 if case.backward else 1]
        self.reads, self.writes = (pair_channels(p, case.rotary_start, self.pairs) for p in pairings)

    def redrawn(self, device: Device, draw: Draw) -> "Rotation":
        other = Rotation(self.case, device, draw)
        other._turns = self._turns
        if self.case.source in ROW_TABLES and draw.tables == self.draw.tables:
            other._tables = self._tables  # a long one takes more time than all the rest of its case
        return other

    def operands(self, earlier: Mapping[str, Operand]) -> Iterable[Operand]:
        return self.constants

    def step(self, piece: Piece, given: Bounded, evidence: Evidence) -> Bounded:
        contract = evidence.contract
        (first, second), factors = ((..., channels) for channels in self.writes), self.factors(piece)
        u, v = (given.value[..., channels] for channels in self.reads)
        carried = None if given.error is None else [given.error[..., channels] for channels in self.reads]
        if 2 * self.pairs == given.value.shape[-1]:  # no channel passes through
            value, error = torch.empty_like(given.value), torch.empty_like(given.value)
        else:
            value = given.value.clone()
            error = torch.zeros_like(value) if given.error is None else given.error.clone()
        value[first], value[second] = factors.turn(u, v)
        error[first], error[second] = self._rounding(contract).element_errors(
            u, v, factors, self._angle_error(piece, contract), carried
        )
        return Bounded(value, error)

    def tightened(
        self, given: Bounded, got: torch.Tensor, ratio: torch.Tensor, contract: Contract
    ) -> torch.Tensor:
        u, v = (given.value[..., channels] for channels in self.reads)
        first, second = ((..., channels) for channels in self.writes)
        # A full table's halves hold different angles, so it keeps no pair's length.
        if self.makes_sines and contract.angles != "exact" and self.case.source != "full-table":
            # A loose angle would let any short vector pass, so the pair's length is held as well.
            carried = None if given.error is None else torch.hypot(*(given.error[..., c] for c in self.reads))
            length, allowed = self._rounding(contract).length_and_bound(torch, u, v, carried)
            length_ratio = torch.hypot(got[first], got[second]).sub_(length).abs_().div_(allowed)
            for half in (ratio[first], ratio[second]):
                torch.maximum(half, length_ratio, out=half)
        if self.case.data == "nonfinite":
            # A NaN or an infinity must show in its own pair; in which of the two outputs is left open.
            finite, vanished = u.isfinite() & v.isfinite(), got[first].isfinite() & got[second].isfinite()
            for part in (first, second):
                ratio[part] = torch.where(finite, ratio[part], torch.where(vanished, math.inf, 0.0))
        return ratio

    def with_best_angles(self, contract: Contract) -> Contract:
        """The contract under which an angle may be off by no more than the dtype's own rounding."""
        dtype = self.case.dtype
        floor = bound.angle_error(self.inv_freq, dtype=dtype, angles="exact", frequencies="given").floor
        return replace(contract, angle_limit=max(floor, bound.FORMATS[dtype].roundoff))

    def _rounding(self, contract: Contract) -> bound.Rounding:
        case = self.case
        arithmetic = contract.working_dtype or bound.arithmetic_dtype(case.dtype, contract.arithmetic)
        tables = None if self.makes_sines else table_dtype(case)
        return bound.Rounding(case.dtype, arithmetic, tables, self.magnitude)

    def blind_from(self, contract: Contract) -> float:
        """The position from which the bound is too wide to show a token that is one position off."""
        if self.case.source != "angles":
            return math.inf
        floor, slope, free_until = self._angle_model(contract)
        # A turn shows once it is twice what is allowed, as the kernel's own error may hide half of it.
        room, moving = np.minimum(self.inv_freq, 1.0) / 2 - floor, slope > 0
        if not moving.any():
            return math.inf
        return float(np.maximum(room[moving] / slope[moving], free_until[moving] + 1).max())

    def _angle_error(self, piece: Piece, contract: Contract) -> torch.Tensor | float:
        if not self.makes_sines or contract.angle_limit is not None:
            return contract.angle_limit or 0.0
        if self.case.table_of == "angles" and contract.angles != "fast":
            return bound.EXACT_ANGLE_ERROR  # the angles count as given, which leaves the sine's own error
        floor, *per_pair = self._angle_model(contract)
        model = bound.AngleError(floor, *(torch.from_numpy(part).to(self.device) for part in per_pair))
        error: torch.Tensor = model.at(self.table_positions(piece).double())
        return error

    def _angle_model(self, contract: Contract) -> bound.AngleError:
        case, frequencies = self.case, contract.frequencies
        if frequencies == "scaled" and case.scaling == "none":
            frequencies = "made"
        return bound.angle_error(
            self.inv_freq,
            dtype=case.dtype,
            angles=contract.angles,
            frequencies=frequencies,
            blended=frequencies == "scaled" and case.scaling in _BLENDED,
        )


STAGE = BACKWARD = Rotation
