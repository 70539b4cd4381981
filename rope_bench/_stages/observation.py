"""What a failing kernel did to one piece of a case, and probes of the same piece with other inputs."""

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
from rope_bench._stages.stage import Contract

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
        self.x, self.got, self.expected = self.input.double(), found.got, found.expected
        self.allowed, self.wrong = found.allowed, found.ratio > 1

    def run(
        self, guarding: Guarding = _AS_USUAL, x: torch.Tensor | None = None, kept: str = ""
    ) -> torch.Tensor:
        """The piece's output. Given `x`, that is its input, and all but it and the tensor `kept` is zero."""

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
        slack = 3 * self.allowed.amax(-1, keepdim=True) + 0.05 * (self.got - self.expected).abs()
        close = ((self.got - candidate).abs() <= slack)[compared]
        return len(close) >= 2 and float(close.double().mean()) >= 0.98

    @cached_property
    def gross(self) -> torch.Tensor:
        """The elements that are wrong by enough to tell one explanation from another."""
        return self.wrong & ~((self.got - self.expected).abs() <= 8 * self.allowed.amax(-1, keepdim=True))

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
