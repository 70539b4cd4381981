"""Faults in a kernel that computes a power-of-two scale for each 32 channels, of q and of a paged k."""

from functools import partial

import torch
from torch import Tensor

import rope_bench
from rope_backends._faults._rotation import Rotation, looked_up, variant


@rope_bench.kernel(group=32, scale_floor=1e-4, scale_rounding="power-of-two", table_dtype="float32")
class GroupScales(Rotation):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        cos_sin_cache: Tensor,
        positions: Tensor,
        q_scales: Tensor,
        k_scales: Tensor,
        k_cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        self.call, self.dtype = looked_up(cos_sin_cache, positions), q.dtype
        codes, scales = self.quantised(k)
        self.write(k_cache.view(torch.uint8), codes.view(torch.uint8), slots)
        self.write_scales(k_scales, scales, slots)
        codes, scales = self.quantised(q)
        q_scales.copy_(scales)
        return codes

    def quantised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        groups = self.turned(x).unflatten(-1, (x.shape[-1] // 32, 32))
        scales = self.rounded_up(self.floored(self.peaks(groups)) / 448)
        codes = (groups / scales[..., None]).flatten(-2).clamp(-448, 448)
        return codes.to(torch.float8_e4m3fn), self.kept(scales)

    def turned(self, x: Tensor) -> Tensor:
        return self.rotated(x.float(), self.call)

    def peaks(self, groups: Tensor) -> Tensor:
        return groups.abs().amax(-1)

    def floored(self, peaks: Tensor) -> Tensor:
        return peaks.clamp(min=1e-4)

    def rounded_up(self, scales: Tensor) -> Tensor:
        return ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)

    def kept(self, scales: Tensor) -> Tensor:
        return scales

    def write(self, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
        real = slots >= 0
        cache[slots[real] // cache.shape[1], slots[real] % cache.shape[1]] = rows.flatten(0, 1)[real]

    write_scales = write


backend = partial(variant, GroupScales)


class ScalesByLogarithm(GroupScales):
    def turned(self, x: Tensor) -> Tensor:
        return super().turned(x).to(self.dtype).float()

    def rounded_up(self, scales: Tensor) -> Tensor:
        return scales.log2().ceil().exp2()


class ScalesNotRounded(GroupScales):
    def rounded_up(self, scales: Tensor) -> Tensor:
        return scales


class ScalesRoundedToNearest(GroupScales):
    def rounded_up(self, scales: Tensor) -> Tensor:
        return scales.log2().round().exp2()


class PeakWithItsSign(GroupScales):
    def peaks(self, groups: Tensor) -> Tensor:
        return groups.amax(-1)


class PeakOfTheWholeHead(GroupScales):
    def peaks(self, groups: Tensor) -> Tensor:
        return super().peaks(groups).amax(-1, keepdim=True).expand(groups.shape[:-1])


class PeakWithNoFloor(GroupScales):
    def floored(self, peaks: Tensor) -> Tensor:
        return peaks


class ReciprocalsStored(GroupScales):
    def kept(self, scales: Tensor) -> Tensor:
        return 1 / scales


class PaddingsScalesStored(GroupScales):
    def write_scales(self, cache: Tensor, rows: Tensor, slots: Tensor) -> None:
        self.write(cache, rows, slots % (cache.shape[0] * cache.shape[1]))
