"""One launch's operands in guarded memory."""

import zlib
from collections.abc import Iterator, Mapping

import torch

from rope_bench._devices.device import Device
from rope_bench._operands.memory import Buffer, Damage, Guarding, bits, poison_bits, without_overlap
from rope_bench._operands.operand import Operand, Role


class Workspace:
    """An operand gets its memory and its values when it is first asked for."""

    def __init__(
        self, operands: Mapping[str, Operand], device: Device, guarding: Guarding, room: int
    ) -> None:
        self.operands, self.tensors = dict(operands), dict[str, torch.Tensor]()
        self._device, self._guarding, self._room = device, guarding, room
        self._buffers: list[Buffer] = []
        self._lent: dict[str, torch.Tensor] = {}

    def borrow(self, lender: "Workspace") -> None:
        """Use its tensors for the operands that a model's layers share."""
        self._lent = {key: x for key, x in lender.tensors.items() if lender.operands[key].shared}

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self.tensors and name in self._lent:
            self.tensors[name] = self._lent[name]
        if name not in self.tensors:
            shared = self.operands[name].buffer
            group = {n: o for n, o in self.operands.items() if n == name or (shared and o.buffer == shared)}
            self.tensors |= zip(group, self.guarded(*group.values()), strict=True)
            for member in group:
                self.fill(member)
        return self.tensors[name]

    def add(self, operand: Operand) -> torch.Tensor:
        """One more, whose name need not be new."""
        self.operands[key := f"{operand.name} {len(self.operands)}"] = operand
        if key in self._lent and not self._holds(self._lent[key], operand):
            del self._lent[key]
        return self[key]

    def _holds(self, tensor: torch.Tensor, operand: Operand) -> bool:
        if (tensor.dtype, tensor.shape) != (operand.dtype, operand.placement.shape) or not operand.values:
            return False
        parts = ((tensor[piece.index], operand.values(piece)) for piece in operand.pieces(self._room))
        return all(torch.equal(bits(part), bits(values).to(part.device)) for part, values in parts)

    def refill(self, operands: Mapping[str, Operand]) -> None:
        """Take these in place of those with their names. One that is only read may keep what it holds."""
        for name, operand in operands.items():
            kept = operand is self.operands.get(name) and operand.role is Role.READ
            self.operands[name] = operand
            if name in self.tensors and not kept:
                self.fill(name, wait=False)
        self._device.finish()  # once, as each wait costs a turn on a GPU that workers share

    def guarded(self, *operands: Operand) -> list[torch.Tensor]:
        """Their views of one new buffer. They hold anything until they are filled."""
        views = {operand.label or operand.name: operand.placement for operand in operands}
        guarding = self._guarding._replace(zero_canaries=True) if operands[0].among_zeros else self._guarding
        self._buffers.append(Buffer(views, operands[0].dtype, self._device, guarding, len(self._buffers)))
        return list(self._buffers[-1].views.values())

    def fill(self, name: str, wait: bool = True) -> None:
        if self.operands[name].values is None:
            self.poisoned(self.tensors[name])
        for part, values in self._parts(name):
            target = without_overlap(part)
            values = values if target is part else values[tuple(map(slice, target.shape))]
            if self.operands[name].follows == "weights":
                # As loaders and fused optimisers write them: the version counter stands still.
                target = target.data
            target.copy_(values, non_blocking=values.is_cpu and not wait)

    def poisoned(self, tensor: torch.Tensor) -> torch.Tensor:
        bits(tensor).fill_(0 if self._guarding.zero_poison else poison_bits(tensor.dtype))
        return tensor

    def first_changed(self) -> Operand | None:
        """Of those that may only be read."""
        for name in self.tensors:
            for part, values in self._parts(name) if self.operands[name].role is Role.READ else ():
                if not torch.equal(bits(part).to(values.device), bits(values)):
                    return self.operands[name]
        return None

    def first_damage(self, device: torch.device) -> Damage | None:
        """A huge buffer's views may be erased, so this is the last check."""
        return next(filter(None, (buffer.first_damage(device) for buffer in self._buffers)), None)

    def _parts(self, name: str) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if (operand := self.operands[name]).values and operand.size:
            for piece in operand.pieces(self._room):
                tensor = self.tensors[name]
                yield tensor if operand.size <= self._room else tensor[piece.index], operand.values(piece)


def checksum(values: torch.Tensor) -> int:
    """Of their bits, so that a huge result need not be kept for comparison."""
    words = bits(values).contiguous()
    if words.is_cpu:
        return zlib.crc32(words.numpy().reshape(-1).data)
    weights = torch.arange(1, 2 * words.numel(), 2, device=words.device)
    return int((words.flatten() * weights).sum())
