"""One piece of a wrong result, as the probes look at it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import InitVar, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from rope_bench._operands.memory import Guarding
from rope_bench._operands.operand import Piece
from rope_bench._results.records import Cause, Worst
from rope_bench._stages.explanation import Explanation, PassesWith, numbered
from rope_bench._stages.operation import Operation, Outputs
from rope_bench._stages.specs import OPTIONAL
from rope_bench._stages.stage import Bounded, Comparison, Contract, Evidence, Stage, Tensors

# The kernel's outputs with these guards and inputs; none if it fails to give any.
Rerun = Callable[[Guarding, Tensors | None], Outputs]
_AS_USUAL = Guarding()
_NOUNS = ("batch row", "token", "head", "channel")
# A guess is tried with as much rounding as any kernel may have in the optional stages.
_LENIENT: dict[str, Any] = {term: values[-1] for spec in OPTIONAL for term, values in spec.precision.items()}


@dataclass
class Observation:
    """Its tensors are float64, in the shape of the piece that holds the element `at`.

    A recording has no kernel to call again, so it goes without `rerun` and `passes_with`.
    """

    operation: Operation
    evidence: Evidence
    at: InitVar[Worst]
    wrong_results: tuple[str, ...]
    meets: Contract | None = None  # a looser contract, under which the values would pass
    passes_with: PassesWith = lambda **changes: False
    rerun: Rerun | None = None
    excerpt: tuple[torch.Tensor, ...] = ()  # if it is one: its batch rows, tokens and heads in the whole
    is_decoding: bool = False  # the recording's last tokens came one by one

    def __post_init__(self, at: Worst) -> None:
        self.case, self.contract = self.operation.case, self.evidence.contract
        self.result = self.operation.results[at.tensor]
        self.piece = piece = next(
            piece
            for piece in self.operation.pieces(at.tensor)
            if all(part.start <= i < part.stop for part, i in zip(piece.index, at.index, strict=False))
        )
        self.worst = tuple(i - part.start for part, i in zip(piece.index, at.index, strict=False))
        # A kernel that is called again may write to the same memory.
        outputs, self.output = self.evidence.outputs, self.evidence.outputs(piece).clone()
        self.evidence = self.evidence._replace(outputs=lambda p: self.output if p == piece else outputs(p))
        self.lenient = self.evidence._replace(contract=replace(self.contract, **_LENIENT))
        found = self.compared_under(self.contract)
        self.got, self.expected, self.allowed, self.wrong = (
            found.got,
            found.expected,
            found.allowed,
            found.ratio > 1,
        )
        # Carried back to the rotation's result, where its probes can read the pairs.
        later = self.after(rotation := self.operation.rotation)
        self._later = [] if any(stage.mixes for stage in later) else later
        if self._later:
            self._gain = math.prod(
                stage.gain(piece, self.given_to(stage), self.evidence) for stage in self._later
            )
            self._due, self.expected = found.expected, self.result_of(rotation, piece).value
            self.got, self.allowed = self._carried_back(found.got), (found.allowed / self._gain).abs()

    def _carried_back(self, output: torch.Tensor) -> torch.Tensor:
        moved: torch.Tensor = (output - self._due) / self._gain
        return self.expected + moved

    def as_seen(self, rotated: torch.Tensor) -> torch.Tensor:
        """What `got` would be, if that were the rotation's result."""
        if not self._later:
            return rotated
        return self._carried_back(
            self.result.compare_from(self.piece, Bounded(rotated), self._later, self.lenient).expected
        )

    @cached_property
    def input(self) -> torch.Tensor:
        """In its own dtype."""
        return self.evidence.inputs(self.piece)

    @cached_property
    def x(self) -> torch.Tensor:
        return self.input.double()

    def compared_under(self, contract: Contract) -> Comparison:
        return self.result.compare(self.piece, self.evidence._replace(contract=contract))

    def given_to(self, stage: Stage, piece: Piece | None = None) -> Bounded:
        return self._through(self.operation.stages[: self.operation.stages.index(stage)], piece or self.piece)

    def result_of(self, stage: Stage, piece: Piece) -> Bounded:
        """For the same place in any tensor."""
        return self._through(self.operation.stages[: self.operation.stages.index(stage) + 1], piece)

    def _through(self, stages: Sequence[Stage], piece: Piece) -> Bounded:
        result = self.operation.results[piece.tensor]
        path = tuple(stage for stage in result.path if stage in stages)
        return replace(result, path=path).expected(piece, self.lenient)

    def after(self, stage: Stage) -> list[Stage]:
        later = self.operation.stages[self.operation.stages.index(stage) + 1 :]
        return [stage for stage in self.result.path if stage in later]

    def follows(self, stage: Stage, guess: Bounded) -> bool:
        """Whether the kernel would be right, near enough, if that were the stage's result."""
        widened = Bounded(guess.value, None if guess.error is None else 2 * guess.error)
        found = self.result.compare_from(self.piece, widened, self.after(stage), self.lenient)
        if not ((found.ratio <= 1.5) | ~(found.expected.isfinite() | found.got.isfinite())).all():
            return False
        # A guess that cannot be told from the correct result explains nothing.
        clearly_wrong = (self.compared_under(self.lenient.contract).ratio > 1.5).any()
        return bool(clearly_wrong) or not torch.allclose(guess.value, self.result_of(stage, self.piece).value)

    def run(
        self, guarding: Guarding = _AS_USUAL, x: torch.Tensor | None = None, kept: str = ""
    ) -> torch.Tensor:
        """The piece's output. `x` replaces its input; all other inputs but the tensor `kept` are then 0."""
        assert self.rerun

        def values(piece: Piece) -> torch.Tensor:
            assert x is not None
            own = x if piece == self.piece else self.operation.values(piece)
            return own if piece == self.piece or piece.tensor == kept else torch.zeros_like(own)

        if not (outputs := self.rerun(guarding, None if x is None else values)):
            return torch.full_like(self.got, torch.nan)
        return outputs[self.piece.tensor][self.piece.index].to(self.operation.device, copy=True)

    def response(self, channels: slice | int) -> torch.Tensor:
        """The output when these channels of every head are 1, and the rest 0."""
        x = torch.zeros_like(self.input)
        x[..., channels] = 1
        return self.run(x=x).double()

    def explained_by(self, candidate: torch.Tensor) -> bool:
        """Whether the wrong elements are, all but a few, far closer to `candidate` than to what is right."""
        return self._is_near(self.as_seen(candidate), self.gross)

    def _is_near(self, candidate: torch.Tensor, compared: torch.Tensor) -> bool:
        steps = 3 if self.output.element_size() > 1 else 1.5
        slack = steps * self.margin + 0.05 * (self.got - self.expected).abs()
        close = ((self.got - candidate).abs() <= slack)[compared]
        return len(close) >= 2 and float(close.double().mean()) >= 0.98

    @cached_property
    def margin(self) -> torch.Tensor:
        """The rounding that may reach an element, if a mistake mixes it with others."""
        return self.allowed.amax(-1, keepdim=True)

    @cached_property
    def gross(self) -> torch.Tensor:
        """The elements that are wrong by enough to tell one explanation from another."""
        margin = self.margin * (8 if self.output.element_size() > 1 else 2)
        return self.wrong & ~((self.got - self.expected).abs() <= margin)

    def covers(self, axis: int) -> bool:
        """Whether every index along an axis has a wrong element."""
        return bool(self._hit(axis).all())

    def _hit(self, axis: int) -> torch.Tensor:
        return self.wrong.movedim(axis, 0).reshape(self.wrong.shape[axis], -1).any(1)

    def _numbered(self, axis: int, places: torch.Tensor) -> str:
        if not self.excerpt or axis == -1:
            return numbered(_NOUNS[axis], places.tolist())
        whole = self.excerpt[axis + 1]
        if len(places) > 1 and len(whole) <= whole[-1]:  # those between were not looked at
            return f"{_NOUNS[axis]}s between {whole[places[0]]} and {whole[places[-1]]}"
        return numbered(_NOUNS[axis], whole[places].tolist())

    def located(self, cause: Cause, key: str, sentence: str) -> Explanation:
        """`{where}` in the sentence becomes such words as "heads 4 and 5 of q"."""
        starts, parts = (*(part.start for part in self.piece.index), 0), []
        for axis in range(-1, -1 - self.wrong.dim(), -1):
            hit = self._hit(axis)
            if self.excerpt and axis == -1 and hit.double().mean() > 0.5:
                continue  # in real data, some channels are too small or too slow to go wrong
            if not hit.all() or len(hit) < self.result.shape[axis]:
                parts.append(self._numbered(axis, hit.nonzero()[:, 0] + starts[axis]))
        name = self.result.label or self.result.name
        # A fault in one head must not shrink to a case of one head, where it would read as the whole.
        key = f"{key}+{'somewhere' if parts else 'everywhere'}"
        return Explanation(cause, key, sentence.replace("{where}", f"{', '.join(parts) or 'all'} of {name}"))


class Remedy(NamedTuple):
    """If the case passes with these changes, the failure has that cause."""

    cause: Cause
    words: str
    changes: dict[str, object]

    @property
    def key(self) -> str:
        return f"right-with-other-{'-'.join(self.changes)}"


class Probes(NamedTuple):
    """What a stage's `probes` module offers, as PROBES. Each function is handed the stage first."""

    explain: Callable[[Any, Observation], Explanation | None]  # the mistake in it that gives the wrong values
    remedies: Callable[[Any, Observation | None], Iterable[Remedy]] = (
        lambda stage, seen: ()
    )  # for any failure
