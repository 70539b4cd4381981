"""The norm's weights, the data that shows its faults, and its step of the oracle."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import ClassVar

import numpy as np
import torch
from msgspec import structs

from rope_bench._cases.case import Case
from rope_bench._devices.device import Device
from rope_bench._operands.layouts import dense
from rope_bench._operands.operand import Follows, Operand, Piece, Role, constant
from rope_bench._stages.rotation.oracle import Rotation
from rope_bench._stages.stage import Bounded, Contract, Draw, Evidence, Result, Stage, Tensors
from rope_reference._norm import Norm as Formula
from rope_reference._norm import Normed

# From far below √eps to where squares overflow float16. Shuffled, so that a few heads span a wide range.
_HEAD_SIZES = (1.0, 1e-3, 700.0, 3e-5, 30.0, 4e-3, 0.0, 0.1, 3e-4, 5.0, 0.02)
_OUTLIER_HEAD = 9
_HEAD_MEANS = (1.5, 0.0, -0.4, -3.0)  # for a centred norm, as shares of the size
_LARGEST_INPUT = 2.0**15  # finite in float16


class Norm(Stage):
    name = "norm"
    follows: ClassVar[tuple[Follows, ...]] = ("weights",)

    def results(self, earlier: Mapping[str, Result]) -> Iterator[Result]:
        for result in super().results(earlier):
            token = result.shape[2] * result.shape[3]
            yield replace(result, least_piece=token) if self.case.norm == "token" else result

    def operands(self, earlier: Mapping[str, Operand]) -> Iterator[Operand]:
        for x in (earlier["q"], earlier["k"]):
            # Every channel is now read and written, whatever the span.
            whole = partial(int, x.size * (2 if self.case.inplace else 1))
            yield replace(x, values=partial(self._sized, x), needed=whole)
        yield from self._weight_operands

    @cached_property
    def _weight_operands(self) -> list[Operand]:
        return [
            constant(name, w.dtype, (w.numel(),), w.flatten, w.numel, "weights")
            for name, w in self.given.items()
        ]

    @cached_property
    def given(self) -> dict[str, torch.Tensor]:
        """The weights and biases, as the kernel gets them: of both signs, and far from 1 and from 0."""
        case, random, given = self.case, np.random.RandomState([self.case.head_dim, self.draw.weights]), {}
        kinds = [kind for kind, has in (("weight", case.weights != "none"), ("bias", case.biases)) if has]
        dtype = getattr(torch, case.dtype if case.weight_dtype == "same" else case.weight_dtype)
        for kind, (name, heads) in itertools.product(kinds, (("q", case.heads), ("k", case.k_heads))):
            shape = (heads, case.head_dim) if case.norm == "token" else (case.head_dim,)
            values = random.uniform(0.4, 1.9, shape) * random.choice([1, 1, 1, -1], shape)
            if kind == "weight":
                if case.weights == "some-zeros":
                    values[..., 1::7] = 0
                values = (np.ones(shape) if case.weights == "ones" else values) - case.norm_offset
            given[f"{name}_{kind}"] = torch.from_numpy(values).to(dtype).to(self.device)
        return given

    def weights(self, name: str) -> torch.Tensor:
        """With the offset."""
        weights = self.given.get(f"{name}_weight", torch.ones((), device=self.device))
        return weights.double() + self.case.norm_offset

    def biases(self, name: str) -> torch.Tensor | None:
        return self.given[f"{name}_bias"].double() if self.case.biases else None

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
        gains, means = last[1]
        return (
            ((x + means if self.case.centred else x) * gains)
            .clamp_(-_LARGEST_INPUT, _LARGEST_INPUT)
            .to(x.dtype)
        )

    @cached_property
    def _last_gains(self) -> dict[str, tuple[Piece, tuple[torch.Tensor, torch.Tensor]]]:
        return {}

    def _gains_of(self, piece: Piece, heads: int) -> tuple[torch.Tensor, torch.Tensor]:
        """What each head is multiplied by, and the mean that it gets before that."""
        case = self.case
        b, s, h = (torch.arange(part.start, part.stop, device=self.device) for part in piece.index)
        token = b[:, None, None] * case.seq + s[:, None]
        if case.layout == "expanded":
            token = torch.zeros_like(token)
        row = token if case.norm == "token" else token * heads + h
        gains = self._gains[row % len(_HEAD_SIZES)]
        means = torch.tensor(_HEAD_MEANS, device=self.device)[row % len(_HEAD_MEANS), None]
        return gains / (1 + h[:, None] % 3) if case.norm == "token" else gains, means

    def formula(self, contract: Contract) -> Formula:
        case = self.case
        rounding = (
            "after-weight" if contract.norm_rounding == "each" and not self.given else contract.norm_rounding
        )
        return Formula(case.norm, case.eps, case.centred, case.dtype, rounding, bool(case.norm_offset))

    def step(self, piece: Piece, given: Bounded, evidence: Evidence) -> Bounded:
        normed = self.formula(evidence.contract).normed(torch, *given)
        return self.weighted(normed, self.weights(piece.tensor), self.biases(piece.tensor), evidence.contract)

    def weighted(
        self, normed: Normed, weights: torch.Tensor | float, biases: torch.Tensor | None, contract: Contract
    ) -> Bounded:
        value, error = normed.value * weights, self.formula(contract).error(torch, normed, weights, biases)
        return Bounded(value if biases is None else value + biases, error)

    def gain(self, piece: Piece, given: Bounded, evidence: Evidence) -> torch.Tensor:
        reciprocal: torch.Tensor = self.formula(evidence.contract).normed(torch, given.value).reciprocal
        return reciprocal * self.weights(piece.tensor)


class NormBackward(Norm):
    """q and k are gradients. The norm's own input comes from the forward pass's q and k."""

    follows = ("weights", "positions", "tables")

    def __init__(self, case: Case, device: Device, draw: Draw) -> None:
        super().__init__(case, device, draw)
        self._room = device.piece_elements
        self._rotation = Rotation(structs.replace(case, backward=False), device, draw)

    def operands(self, earlier: Mapping[str, Operand]) -> Iterator[Operand]:
        for gradient, x in ((earlier[name], earlier[f"{name}_input"]) for name in ("q", "k")):
            yield replace(x, values=partial(self._sized, x), needed=partial(int, x.size))
            whole = partial(int, x.size * (2 if self.case.inplace else 1))
            values = partial(self._damped, gradient) if self.case.head_sizes == "wide" else gradient.values
            yield replace(gradient, needed=whole, values=values)
        yield from self._weight_operands
        for name, given in self.given.items():
            yield Operand(
                f"{name}_grad", Role.WRITTEN, given.dtype, dense((given.numel(),)), None, given.numel
            )

    def _damped(self, plain: Operand, piece: Piece) -> torch.Tensor:
        """The gradient of a tiny head is divided by its size, which could overflow float16."""
        assert plain.values is not None
        x, sizes = (
            plain.values(piece),
            self._gains_of(piece, plain.placement.shape[2])[0].amin(-1, keepdim=True),
        )
        return (x * sizes.clamp(self.case.eps**0.5, 1)).to(x.dtype)

    def forward_input(self, piece: Piece, evidence: Evidence) -> Bounded:
        x = Bounded(evidence.inputs(piece._replace(tensor=f"{piece.tensor}_input")).double())
        return self._rotation.step(piece, x, evidence) if self.case.norm_place == "after" else x

    def normed(self, piece: Piece, evidence: Evidence) -> Normed:
        return self.formula(evidence.contract).normed(torch, *self.forward_input(piece, evidence))

    def step(self, piece: Piece, given: Bounded, evidence: Evidence) -> Bounded:
        formula, weights = self.formula(evidence.contract), self.weights(piece.tensor)
        normed, carried = self.normed(piece, evidence), 0.0 if given.error is None else given.error
        error = formula.input_gradient_error(torch, normed, given.value, carried, weights)
        return Bounded(formula.input_gradient(normed, given.value * weights), error)

    def gain(self, piece: Piece, given: Bounded, evidence: Evidence) -> torch.Tensor:
        reciprocal: torch.Tensor = self.normed(piece, evidence).reciprocal
        return reciprocal * self.weights(piece.tensor)

    def results(self, earlier: Mapping[str, Result]) -> Iterator[Result]:
        yield from (own := list(super().results(earlier)))
        for name, given in self.given.items():
            through = next(result for result in own if name.startswith(result.name))
            start = _remembered(partial(self._summed, name, replace(through, path=through.path[:-1])))
            result = Result(
                f"{name}_grad", f"{name}_grad", (given.numel(),), f"the gradient of {name}", True, start
            )
            yield replace(result, maker=self, repeatable=False)

    def _summed(self, name: str, upstream: Result, evidence: Evidence) -> Bounded:
        """The gradient of a weight or a bias: a sum over tokens, and over heads if they share it."""
        formula, shape = self.formula(evidence.contract), self.given[name].shape
        sums = torch.zeros((4, *shape), dtype=torch.float64, device=self.device)
        for piece in upstream.pieces(self._room):
            gradient, error = upstream.expected(piece, evidence)
            carried = torch.zeros_like(gradient) if error is None else error
            if name.endswith("bias"):
                terms, errors = formula.bias_terms(torch, gradient, carried)
            else:
                terms, errors = formula.weight_terms(torch, self.normed(piece, evidence), gradient, carried)
            for total, part in zip(sums, (terms, terms.abs(), errors, errors.square()), strict=True):
                total += part.flatten(0, -1 - len(shape)).sum(0)
        count = math.prod(upstream.shape[: -len(shape)])
        value, sizes, errors, squares = sums.flatten(1)
        independent = self.case.layout != "expanded"
        return Bounded(value, formula.sum_error(torch, count, sizes, errors, squares, independent))


def _remembered(whole: Callable[[Evidence], Bounded]) -> Callable[[Piece, Evidence], Bounded]:
    """A sum takes a pass over all tokens, and each repeat of a call is held against it."""

    @cache
    def of(contract: Contract, inputs: Tensors) -> Bounded:
        return whole(Evidence(contract, inputs, inputs))

    return lambda piece, evidence: of(evidence.contract, evidence.inputs)


STAGE, BACKWARD = Norm, NormBackward
