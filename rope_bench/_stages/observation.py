"""What a failing kernel did to one piece of a case, and probes of the same piece with other inputs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import InitVar, dataclass
from functools import cached_property

import torch

from rope_bench._operands.memory import Guarding
from rope_bench._operands.operand import Piece
from rope_bench._results.records import Worst
from rope_bench._stages.explanation import PassesWith, numbered
from rope_bench._stages.judge import Judge
from rope_bench._stages.operation import Operation
from rope_bench._stages.stage import Bounded, Contract, Stage

# The kernel's results with these guards and inputs; none if it fails to give any.
Rerun = Callable[[Guarding, Callable[[Piece], torch.Tensor] | None], Mapping[str, torch.Tensor]]
_AS_USUAL = Guarding()


@dataclass
class Observation:
    """float64 tensors of shape [batch, seq, heads, head_dim], for the piece that holds the worst element."""

    operation: Operation
    contract: Contract
    meets: Contract | None  # a looser one, under which the values would pass
    passes_with: PassesWith
    spoiled: tuple[str, ...]  # the tensors that have a wrong element
    _rerun: Rerun
    at: InitVar[Worst]

    def __post_init__(self, at: Worst) -> None:
        self.case = self.operation.case
        self.piece = next(
            piece
            for piece in self.operation.pieces(at.tensor)
            if all(part.start <= i < part.stop for part, i in zip(piece.index, at.index, strict=False))
        )
        self.worst = tuple(i - part.start for part, i in zip(self.piece.index, at.index, strict=False))
        self.input = self.operation.values(self.piece)
        self.output = self.run()
        found = Judge(self.operation, self.contract).compare(self.piece, self.input, self.output)
        # In the units of the rotation's result, whatever scale comes after it.
        gain = math.prod(stage.gain(self.piece) for stage in self.operation.stages)
        self.got, self.expected, self.allowed = found.got / gain, found.expected / gain, found.allowed / gain
        self.x, self.wrong = self.input.double(), found.ratio > 1
        self.loosest = self.contract._replace(norm_rounding="each")
        self._judge = Judge(self.operation, self.loosest)

    def given_to(self, stage: Stage) -> Bounded:
        earlier = self.operation.stages[: self.operation.stages.index(stage)]
        return self._judge.flow(self.piece, Bounded(self.input.double()), earlier)[-1]

    def result_of(self, stage: Stage, piece: Piece) -> Bounded:
        """For the same place in any tensor."""
        stages = self.operation.stages[: self.operation.stages.index(stage) + 1]
        return self._judge.flow(piece, Bounded(self.operation.values(piece).double()), stages)[-1]

    def follows(self, stage: Stage, result: Bounded) -> bool:
        """Whether the kernel would be right, near enough, if that were the stage's result."""
        later = self.operation.stages[self.operation.stages.index(stage) + 1 :]
        widened = Bounded(result.value, None if result.error is None else 2 * result.error)
        found = self._judge.compare_from(self.piece, widened, later, self.output)
        fits = (found.ratio <= 1.5) | ~(found.expected.isfinite() | found.got.isfinite())
        # A guess that cannot be told from the correct result explains nothing.
        differs = self._judge.compare(self.piece, self.input, self.output).ratio > 1.5
        return bool(fits.all()) and (
            bool(differs.any()) or not torch.allclose(result.value, self.result_of(stage, self.piece).value)
        )

    def run(
        self, guarding: Guarding = _AS_USUAL, x: torch.Tensor | None = None, kept: str = ""
    ) -> torch.Tensor:
        """The piece's output. `x` replaces its input; all other inputs but the tensor `kept` are then 0."""

        def values(piece: Piece) -> torch.Tensor:
            assert x is not None
            own = x if piece == self.piece else self.operation.values(piece)
            return own if piece == self.piece or piece.tensor == kept else torch.zeros_like(own)

        if not (outputs := self._rerun(guarding, None if x is None else values)):
            return torch.full_like(self.input, torch.nan)
        return outputs[self.piece.tensor][self.piece.index].to(self.operation.device, copy=True)

    def response(self, channels: slice | int) -> torch.Tensor:
        """The output when these channels of every head are 1, and the rest 0."""
        x = torch.zeros_like(self.input)
        x[..., channels] = 1
        return self.run(x=x).double()

    def explained_by(self, candidate: torch.Tensor) -> bool:
        """Whether the wrong elements are, all but a few, far closer to `candidate` than to what is right."""
        return self._is_near(candidate, self.gross)

    def _is_near(self, candidate: torch.Tensor, compared: torch.Tensor) -> bool:
        slack = (3 if self.output.element_size() > 1 else 1.5) * self.allowed.amax(
            -1, keepdim=True
        ) + 0.05 * (self.got - self.expected).abs()
        close = ((self.got - candidate).abs() <= slack)[compared]
        return len(close) >= 2 and float(close.double().mean()) >= 0.98

    @cached_property
    def gross(self) -> torch.Tensor:
        """The elements that are wrong by enough to tell one explanation from another."""
        margin = self.allowed.amax(-1, keepdim=True) * (8 if self.output.element_size() > 1 else 2)
        return self.wrong & ~((self.got - self.expected).abs() <= margin)

    def covers(self, axis: int) -> bool:
        """Whether every index along an axis has a wrong element."""
        return bool(self.wrong.movedim(axis, 0).flatten(1).any(1).all())

    def where(self) -> str:
        """Where the wrong elements lie, such as "heads 4 and 5 of q"."""
        starts, parts = (*(part.start for part in self.piece.index), 0), []
        for axis, noun in ((3, "channel"), (2, "head"), (1, "token"), (0, "batch row")):
            hit = self.wrong.movedim(axis, 0).flatten(1).any(1)
            if not hit.all() or len(hit) < self.operation.operands[self.piece.tensor].placement.shape[axis]:
                parts.append(numbered(noun, (hit.nonzero()[:, 0] + starts[axis]).tolist()))
        name = f"the gradient of {self.piece.tensor}" if self.case.backward else self.piece.tensor
        return f"{', '.join(parts) or 'all'} of {name}"
