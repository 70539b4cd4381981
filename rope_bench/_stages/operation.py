"""A case's stages in order, and the operands that they need."""

import importlib
from collections.abc import Iterator
from functools import cache

import torch

from rope_bench._cases.case import STAGES, Case, element_count, is_sparse, stages_of
from rope_bench._devices.choosing import device_named
from rope_bench._devices.cpu import Device
from rope_bench._operands.operand import Operand, Piece, Role
from rope_bench._stages.activations import Activations
from rope_bench._stages.rotation.stage import Rotation
from rope_bench._stages.stage import Stage

_SMALL_CASE = 2**18  # elements; below this, a GPU's launch overhead outweighs its speed


@cache
def stage_classes() -> dict[str, type[Stage]]:
    return {name: importlib.import_module(f"{__package__}.{name}.stage").STAGE for name in STAGES}


class Operation:
    """Its data is worked out and checked on `device`: the CPU, unless the case is large."""

    def __init__(self, case: Case, kernel_device: Device) -> None:
        self.case, self.kernel_device = case, kernel_device
        small = element_count(case) <= _SMALL_CASE and not is_sparse(case)
        worker = device_named("cpu") if small else kernel_device
        self.device, self.room = worker.tensors, worker.piece_elements
        self.stages = [stage_classes()[name](case, worker) for name in stages_of(case)]
        self.rotation = next(stage for stage in self.stages if isinstance(stage, Rotation))
        activations = Activations(case, worker, self.rotation)
        self.scale, self.results = activations.scale, activations.results
        self.operands: dict[str, Operand] = {operand.name: operand for operand in activations.operands()}
        for stage in self.stages:
            self.operands |= {operand.name: operand for operand in stage.operands(self.operands)}

    def pieces(self, name: str) -> Iterator[Piece]:
        return self.operands[name].pieces(self.room)

    def values(self, piece: Piece) -> torch.Tensor:
        """Of an operand that is read. They may be shared, so they are never written to."""
        make = self.operands[piece.tensor].values
        assert make is not None
        return make(piece)

    def needed_bytes(self) -> int:
        """What the job needs to move, whatever a kernel really does. docs/timing.md states the formula."""
        return sum(
            operand.needed() * operand.dtype.itemsize * (2 if operand.role is Role.BOTH else 1)
            for operand in self.operands.values()
            if operand.needed
        )
