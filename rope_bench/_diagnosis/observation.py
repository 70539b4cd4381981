"""What a failing kernel did to one piece of a case, and probes of the same piece with other inputs."""

from collections.abc import Callable
from functools import cached_property

import torch

from rope_bench._cases.case import Case
from rope_bench._checks.accuracy import Judge
from rope_bench._checks.launching import launch_once
from rope_bench._checks.subject import Subject
from rope_bench._diagnosis.explanation import numbered
from rope_bench._inputs.memory import Guarding
from rope_bench._inputs.problem import Piece, Problem
from rope_bench._results.records import Worst

_AS_USUAL = Guarding()


class Observation:
    """float64 tensors of shape [batch, seq, heads, head_dim], for the piece that holds the worst element."""

    def __init__(self, subject: Subject, case: Case, worst: Worst) -> None:
        self.subject, self.case = subject, case
        self.problem = Problem(case, subject.profile.tensors)
        self.piece = next(
            piece
            for piece in self.problem.pieces(worst.tensor)
            if all(part.start <= i < part.stop for part, i in zip(piece.index, worst.index, strict=False))
        )
        self.worst = tuple(i - part.start for part, i in zip(self.piece.index, worst.index, strict=False))
        self.input, self.output = self.problem.values(self.piece), self.run()
        found = Judge(self.problem, subject.contract).compare(self.piece, self.input, self.output)
        self.x, self.got, self.expected = self.input.double(), found.got, found.expected
        self.allowed, self.wrong = found.allowed, found.ratio > 1
        self.factors = self.problem.factors(self.piece)
        self.u, self.v = (self.x[..., channels] for channels in self.problem.reads)

    def run(self, guarding: Guarding = _AS_USUAL, x: torch.Tensor | None = None) -> torch.Tensor:
        """The piece's output. Given `x`, that is the piece's input, and all other input is zero."""

        def values(piece: Piece) -> torch.Tensor:
            assert x is not None
            return x if piece == self.piece else torch.zeros_like(self.problem.values(piece))

        outcome = launch_once(self.subject, self.problem, guarding, None if x is None else values)
        if outcome.fault:
            return torch.full_like(self.problem.values(self.piece), torch.nan)
        outputs = outcome.outputs | outcome.returned
        return outputs[self.piece.tensor][self.piece.index].to(self.problem.device, copy=True)

    def response(self, channels: slice | int) -> torch.Tensor:
        """The output when these channels of every head are 1, and the rest 0."""
        x = torch.zeros_like(self.input)
        x[..., channels] = 1
        return self.run(x=x).double()

    def explained_by(self, candidate: torch.Tensor) -> bool:
        """Whether the wrong elements are, all but a few, far closer to `candidate` than to what is right."""
        slack = 3 * self.allowed.amax(-1, keepdim=True) + 0.05 * (self.got - self.expected).abs()
        close = ((self.got - candidate).abs() <= slack)[self.gross]
        return len(close) >= 2 and float(close.double().mean()) >= 0.98

    def written(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """The input with its pairs replaced."""
        result = self.x.clone()
        result[..., self.problem.writes[0]], result[..., self.problem.writes[1]] = first, second
        return result

    @cached_property
    def gross(self) -> torch.Tensor:
        """The elements that are wrong by enough to tell one explanation from another."""
        return self.wrong & ~((self.got - self.expected).abs() <= 8 * self.allowed.amax(-1, keepdim=True))

    @cached_property
    def in_span(self) -> torch.Tensor:
        channel = torch.arange(self.case.head_dim, device=self.x.device) - self.case.rotary_start
        return (channel >= 0) & (channel < self.case.rotary_dim)

    def by_pair(self, tensor: torch.Tensor, combine: Callable[..., torch.Tensor]) -> torch.Tensor:
        return combine(*(tensor[..., channels] for channels in self.problem.writes))

    def covers(self, axis: int) -> bool:
        """Whether every index along an axis has a wrong element."""
        return bool(self.wrong.movedim(axis, 0).flatten(1).any(1).all())

    def where(self) -> str:
        """Where the wrong elements lie, such as "heads 4 and 5 of q"."""
        starts, parts = (*(part.start for part in self.piece.index), 0), []
        for axis, noun in ((3, "channel"), (2, "head"), (1, "token"), (0, "batch row")):
            hit = self.wrong.movedim(axis, 0).flatten(1).any(1)
            if not hit.all():
                parts.append(numbered(noun, (hit.nonzero()[:, 0] + starts[axis]).tolist()))
        name = f"the gradient of {self.piece.tensor}" if self.case.backward else self.piece.tensor
        return f"{', '.join(parts) or 'all'} of {name}"
