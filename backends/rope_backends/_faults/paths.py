"""Faults on a path that a kernel takes only for some calls: by size, by mode or by its threads."""

from functools import partial

import torch
from torch import Tensor

from rope_backends._faults._rotation import Call, Rotation, variant


class Dispatching(Rotation):
    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, pair_axis: Tensor) -> Tensor:
        positions = self.positions(x, positions)
        rows = positions[self.axes(pair_axis, len(positions))].movedim(0, -1)[:, :, None]
        columns = torch.arange(len(pair_axis), device=x.device)
        sign = -1 if self.turns_back(x) else 1
        return self.shared_out(x, Call(cos[rows, columns].float(), sign * sin[rows, columns].float()))

    def positions(self, x: Tensor, positions: Tensor) -> Tensor:
        return positions

    def axes(self, pair_axis: Tensor, count: int) -> Tensor:
        return pair_axis

    def turns_back(self, x: Tensor) -> bool:
        return False

    def shared_out(self, x: Tensor, call: Call) -> Tensor:
        return self.rotated(x, call)


backend = partial(variant, Dispatching)


class WrongWithoutGrad(Dispatching):
    def turns_back(self, x: Tensor) -> bool:
        return not torch.is_grad_enabled()


class WrongUnderInferenceMode(Dispatching):
    def turns_back(self, x: Tensor) -> bool:
        return torch.is_inference_mode_enabled() and x.shape[1] == 1


class HalfPrecisionPrefill(Dispatching):
    def turns_back(self, x: Tensor) -> bool:
        batch, seq, _, width = x.shape
        return x.dtype == torch.float16 and width == 96 and batch * seq >= 512


class SizesOfItsOwn(Dispatching):
    """No grid lists these sizes; only its source does."""

    def turns_back(self, x: Tensor) -> bool:
        return x.dtype == torch.bfloat16 and x.shape[1] == 77 and x.shape[3] == 88


class TiledPrefillHasOneRow(Dispatching):
    def positions(self, x: Tensor, positions: Tensor) -> Tensor:
        tiled = x.shape[3] % 64 == 0 and x.shape[1] >= 128
        return positions[:, :1].expand_as(positions) if tiled else positions


class TileTakesItsFirstRow(Dispatching):
    def positions(self, x: Tensor, positions: Tensor) -> Tensor:
        batch, seq = positions.shape[1:]
        if batch * seq < 2048:
            return positions
        tokens = torch.arange(batch * seq, device=x.device).view(batch, seq)
        return positions[:, tokens // 128 * 128 // seq, tokens % seq]


class FarRowsClamped(Dispatching):
    def positions(self, x: Tensor, positions: Tensor) -> Tensor:
        return positions.clamp(max=262_143)


class SlicesConsecutiveRows(Dispatching):
    def positions(self, x: Tensor, positions: Tensor) -> Tensor:
        run = positions[..., :1] + torch.arange(x.shape[1], device=x.device)
        return run if self.are_consecutive(positions, run) else positions

    def are_consecutive(self, positions: Tensor, run: Tensor) -> bool:
        return torch.equal(positions, run)


class SortedTakenForConsecutive(SlicesConsecutiveRows):
    def are_consecutive(self, positions: Tensor, run: Tensor) -> bool:
        return torch.equal(positions[..., -1:], run[..., -1:]) and bool((positions.diff() >= 0).all())


class TwoAxesTakenForBlocks(Dispatching):
    def axes(self, pair_axis: Tensor, count: int) -> Tensor:
        return pair_axis.sort().values if count == 2 else pair_axis


class TokensSharedAmongThreads(Dispatching):
    def shared_out(self, x: Tensor, call: Call) -> Tensor:
        done, out = self.share(x.shape[1], torch.get_num_threads()) * torch.get_num_threads(), x.clone()
        out[:, :done] = self.rotated(x, call)[:, :done]
        return out

    def share(self, tokens: int, threads: int) -> int:
        return -(-tokens // threads)


class LastThreadsShareDropped(TokensSharedAmongThreads):
    def share(self, tokens: int, threads: int) -> int:
        return tokens // threads
