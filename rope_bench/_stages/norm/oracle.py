"""The norm's weights, the data that shows its faults, and its step of the oracle."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from rope_bench._operands.operand import Operand, Piece, constant
from rope_bench._stages.stage import Bounded, Contract, Evidence, Result, Stage
from rope_reference._bound import norm_error
from rope_reference._fused import mean_square

# From far below √eps to where squares overflow float16. Shuffled, so that a few heads span a wide range.
_HEAD_SIZES = (1.0, 1e-3, 700.0, 3e-5, 30.0, 4e-3, 0.0, 0.1, 3e-4, 5.0, 0.02)
_OUTLIER_HEAD = 9
_LARGEST_INPUT = 2.0**15  # finite in float16


class Norm(Stage):
    name = "norm"
    follows = ("weights",)

    def results(self, earlier: Mapping[str, Result]) -> Iterator[Result]:
        for result in super().results(earlier):
            token = result.shape[2] * result.shape[3]
            yield replace(result, least_piece=token) if self.case.norm == "token" else result

    def operands(self, earlier: Mapping[str, Operand]) -> Iterator[Operand]:
        for name in ("q", "k"):
            x = earlier[name]
            # Every channel is now read and written, whatever the span.
            whole = partial(int, x.size * (2 if self.case.inplace else 1))
            yield replace(x, values=partial(self._sized, x), needed=whole)
        yield from self._weight_operands

    @cached_property
    def _weight_operands(self) -> list[Operand]:
        return [
            constant(f"{name}_weight", w.dtype, (w.numel(),), w.flatten, w.numel, "weights")
            for name, w in self._given.items()
        ]

    @cached_property
    def _given(self) -> dict[str, torch.Tensor]:
        """The weights in the tensor's dtype: of both signs, and far from 1."""
        case, random, given = self.case, np.random.RandomState([self.case.head_dim, self.draw.weights]), {}
        if case.weights == "none":
            return {}
        for name, heads in (("q", case.heads), ("k", case.k_heads)):
            shape = (heads, case.head_dim) if case.norm == "token" else (case.head_dim,)
            factors = random.uniform(0.4, 1.9, shape) * random.choice([1, 1, 1, -1], shape)
            weights = (np.ones(shape) if case.weights == "ones" else factors) - case.norm_offset
            given[name] = torch.from_numpy(weights).to(self.device, getattr(torch, case.dtype))
        return given

    def weights(self, name: str) -> torch.Tensor | float:
        """With the offset."""
        return self._given[name].double() + self.case.norm_offset if self._given else 1.0

    @cached_property
    def _gains(self) -> torch.Tensor:
        """A row for each size. What lies outside the span is larger, so that a mean over the span differs."""
        case = self.case
        gains = torch.tensor(_HEAD_SIZES, device=self.device)[:, None].repeat(1, case.head_dim) * 2
        gains[:, case.rotary_start : case.rotary_start + case.rotary_dim] /= 2
        gains[_OUTLIER_HEAD, case.head_dim // 3] *= 50
        return gains

    def _sized(self, plain: Operand, piece: Piece) -> torch.Tensor:
        assert plain.values is not None
        x = plain.values(piece)
        if self.case.head_sizes == "even":
            return x
        # Timing refills the same piece in hundreds of buffers.
        if (last := self._last_gains.get(piece.tensor)) is None or last[0] != piece:
            last = self._last_gains[piece.tensor] = piece, self._gains_of(piece, plain.placement.shape[2])
        return (x * last[1]).clamp_(-_LARGEST_INPUT, _LARGEST_INPUT).to(x.dtype)

    @cached_property
    def _last_gains(self) -> dict[str, tuple[Piece, torch.Tensor]]:
        return {}

    def _gains_of(self, piece: Piece, heads: int) -> torch.Tensor:
        case = self.case
        b, s, h = (torch.arange(part.start, part.stop, device=self.device) for part in piece.index)
        token = b[:, None, None] * case.seq + s[:, None]
        if case.layout == "expanded":
            token = torch.zeros_like(token)
        if case.norm == "token":
            return self._gains[token % len(_HEAD_SIZES)] / (1 + h[:, None] % 3)
        return self._gains[(token * heads + h) % len(_HEAD_SIZES)]

    def step(self, piece: Piece, given: Bounded, evidence: Evidence) -> Bounded:
        return self.weighted(self.normed(given.value), self.weights(piece.tensor), evidence.contract)

    def normed(self, x: torch.Tensor) -> torch.Tensor:
        """Before any weight."""
        mean: torch.Tensor = mean_square(x, self.case.norm)
        return x / (mean + self.case.eps).sqrt()

    def weighted(self, normed: torch.Tensor, weights: torch.Tensor | float, contract: Contract) -> Bounded:
        case = self.case
        width = case.head_dim * (normed.shape[-2] if case.norm == "token" else 1)
        weights = torch.as_tensor(weights, dtype=torch.float64, device=self.device)
        rounding = (
            contract.norm_rounding if self._given or contract.norm_rounding == "once" else "after-weight"
        )
        error = norm_error(torch, normed, weights, width, case.dtype, rounding, bool(case.norm_offset))
        return Bounded(normed * weights, error)


STAGE = Norm
