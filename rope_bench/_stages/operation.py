"""A case's stages in order, with the operands that they need and the results that they make."""

import copy
import importlib
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Self

import torch

from rope_bench._cases.case import Case, element_count, is_sparse, stage_elements, stages_of
from rope_bench._cases.scaling import table_entries
from rope_bench._devices.choosing import device_named
from rope_bench._devices.device import Device
from rope_bench._operands.operand import Operand, Piece
from rope_bench._operands.workspace import checksum
from rope_bench._stages.activations import Activations
from rope_bench._stages.rotation.oracle import Rotation
from rope_bench._stages.stage import Contract, Draw, Evidence, Stage

Outputs = Mapping[str, torch.Tensor]  # by the name of a result, and in its shape
_OWN = Draw()
_SMALL_CASE = 2**18  # elements; below this, a GPU's launch overhead outweighs its speed


@cache
def _stage_class(name: str, backward: bool) -> type[Stage]:
    oracle = importlib.import_module(f"{__package__}.{name}.oracle")
    found: type[Stage] = oracle.BACKWARD if backward else oracle.STAGE
    return found


class Operation:
    """Its data is worked out and checked on `device`: the CPU, unless the case is large."""

    def __init__(self, case: Case, kernel_device: Device, draw: Draw = _OWN, on_device: bool = False) -> None:
        self.case, self.kernel_device = case, kernel_device
        size = max(element_count(case), stage_elements(case), table_entries(case) // 16)
        worth_it = size > _SMALL_CASE or is_sparse(case) or on_device
        self._oracle = kernel_device if worth_it and kernel_device.has_float64 else device_named("cpu")
        self.device, self.room = self._oracle.tensors, self._oracle.piece_elements
        stages = [_stage_class(s.name, case.backward)(case, self._oracle, draw) for s in stages_of(case)]
        self._assemble(draw, stages[::-1] if case.backward else stages)

    def _assemble(self, draw: Draw, stages: list[Stage]) -> None:
        self.draw, self.stages = draw, stages
        self.rotation = next(stage for stage in stages if isinstance(stage, Rotation))
        for number, stage in enumerate(stages):
            stage.join(stages[:number])
        self.settings = {name: value for stage in stages for name, value in stage.settings().items()}
        activations = Activations(self.case, self._oracle, self.rotation, draw)
        self.scale = activations.scale
        self.operands: dict[str, Operand] = {operand.name: operand for operand in activations.operands()}
        self.results = {result.name: result for result in activations.results()}
        for stage in stages:
            self.operands |= {operand.name: operand for operand in stage.operands(self.operands)}
            self.results |= {result.name: result for result in stage.results(self.results)}
        self.returned = [name for name, result in self.results.items() if result.returned]
        self.in_place = self.results["q"].holder == "q"

    def redrawn(self, draw: Draw) -> Self:
        """The same shapes with other contents. A stage is shared if it reads nothing that changes."""
        other, changed = copy.copy(self), self.draw.differences(draw)
        stages = [
            s.redrawn(self._oracle, draw) if changed.intersection(s.follows) else s for s in self.stages
        ]
        other._assemble(draw, stages)
        return other

    def at(self, positions: torch.Tensor) -> Self:
        """With recorded positions, [axes, batch, seq], in place of those that its case would draw."""
        self.rotation.positions = positions.to(self.device)
        return self

    def pieces(self, name: str, room: int | None = None) -> Iterator[Piece]:
        return self.results[name].pieces(self.room if room is None else room)

    def gathered(self, holders: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: self.results[name].gathered(holder) for name, holder in holders.items()}

    def values(self, piece: Piece) -> torch.Tensor:
        """Of an operand that is read. They may be shared, so they are never written to."""
        make = self.operands[piece.tensor].values
        assert make is not None
        return make(piece)

    def evidence(self, contract: Contract, outputs: Outputs) -> Evidence:
        """Of a call that was given this operation's own inputs."""
        return Evidence(
            contract, self.values, lambda piece: outputs[piece.tensor][piece.index].to(self.device)
        )

    def checksums(self, outputs: Outputs) -> list[int]:
        parts = (x[piece.index].to(self.device) for name, x in outputs.items() for piece in self.pieces(name))
        if self.case.data == "nonfinite":
            parts = (x.masked_fill(x.isnan(), torch.nan) for x in parts)  # one NaN is as good as another
        return list(map(checksum, parts))

    def needed_bytes(self) -> int:
        """What the job needs to move, whatever a kernel really does. docs/timing.md states the formula."""
        return sum(
            operand.needed() * operand.dtype.itemsize for operand in self.operands.values() if operand.needed
        )
