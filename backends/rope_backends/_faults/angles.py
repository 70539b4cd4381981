"""Faults in a kernel that makes its angles from the frequencies that it is given."""

import math
from functools import partial

import torch
from torch import Tensor

from rope_backends._faults._rotation import Call, Rotation, variant


class ByAngles(Rotation):
    def __call__(
        self,
        x: Tensor,
        positions: Tensor,
        inv_freq: Tensor,
        magnitude: float,
        pair_axis: Tensor,
        interleaved: bool,
    ) -> Tensor:
        by_pair = positions.movedim(0, -1)[:, :, None, self.axes(pair_axis, positions)]
        angles = self.angles(by_pair, inv_freq.float())
        call = Call(angles.cos() * magnitude, angles.sin() * magnitude, interleaved)
        return self.finished(x, call, len(positions), magnitude)

    def axes(self, pair_axis: Tensor, positions: Tensor) -> Tensor:
        return pair_axis

    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return positions.float() * inv_freq

    def finished(self, x: Tensor, call: Call, axes: int, magnitude: float) -> Tensor:
        return self.rotated(x, call)


backend = partial(variant, ByAngles)


class TimeAxisOnly(ByAngles):
    def axes(self, pair_axis: Tensor, positions: Tensor) -> Tensor:
        return torch.zeros_like(pair_axis)


class SectionsAlwaysBlocked(ByAngles):
    def axes(self, pair_axis: Tensor, positions: Tensor) -> Tensor:
        return pair_axis.sort().values


class LongPromptsHaveOneAxis(ByAngles):
    def axes(self, pair_axis: Tensor, positions: Tensor) -> Tensor:
        return pair_axis * (positions.shape[2] < 1000)


class ImageBetweenTextsLost(ByAngles):
    def axes(self, pair_axis: Tensor, positions: Tensor) -> Tensor:
        # It looks at the first and the last token to see whether the axes differ at all.
        differs = (positions != positions[:1]).any(0)
        return pair_axis * (differs[:, :1].any() | differs[:, -1:].any() | (differs.shape[1] < 12))


class MultiAxisPairing(ByAngles):
    def finished(self, x: Tensor, call: Call, axes: int, magnitude: float) -> Tensor:
        return self.rotated(x, Call(call.cos, call.sin, call.interleaved and axes == 1))


class MagnitudeOnWholeHead(ByAngles):
    def finished(self, x: Tensor, call: Call, axes: int, magnitude: float) -> Tensor:
        out, width = self.rotated(x, call), 2 * call.cos.shape[-1]
        out[..., width:] *= magnitude
        return out


class PositionsFromOne(ByAngles):
    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return super().angles(positions + 1, inv_freq)


class PositionsUnsigned(ByAngles):
    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return super().angles(positions.abs(), inv_freq)


class PositionsInShort(ByAngles):
    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return super().angles(positions.short(), inv_freq)


class PositionsInBfloat(ByAngles):
    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return super().angles(positions.bfloat16(), inv_freq)


class FrequenciesInBfloat(ByAngles):
    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return super().angles(positions, inv_freq.bfloat16().float())


class AutocastAngles(ByAngles):
    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        return (positions.float() @ inv_freq.diag()).float()


class FastSine(ByAngles):
    def angles(self, positions: Tensor, inv_freq: Tensor) -> Tensor:
        # As hardware does: the angle is first made into turns, in float32.
        turns = super().angles(positions, inv_freq) * (1 / math.tau)
        return (turns - turns.round()) * math.tau
