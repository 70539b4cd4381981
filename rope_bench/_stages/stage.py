"""A step of the oracle, and the results that pass through it. docs/architecture.md says how to add one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self, TypeAlias

import torch

from rope_bench._cases.case import Case
from rope_bench._devices.device import Device
from rope_bench._operands.memory import bits
from rope_bench._operands.operand import Follows, Operand, Piece, pieces_of
from rope_bench._results.records import Symptom
from rope_bench._stages.specs import Terms
from rope_reference import _bound as bound
from rope_reference._bound import Frequencies

Tensors: TypeAlias = Callable[[Piece], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Contract(Terms):
    frequencies: Frequencies = "given"
    # For measuring against another rule, in place of what the terms allow.
    working_dtype: str | None = None
    angle_limit: float | None = None


class Draw(NamedTuple):
    """Which contents a case's operands have. All 0 are the case's own."""

    data: int = 0
    positions: int = 0
    tables: int = 0
    slots: int = 0
    weights: int = 0  # and scales
    forward: int = 0  # the inputs of the forward pass, in a backward case
    steps_back: int = 0  # in a decoding loop that ends at the case's own positions

    def differences(self, other: "Draw") -> set[str]:
        parts = {part for part, own, new in zip(self._fields, self, other, strict=True) if own != new}
        return parts | {"positions"} if "steps_back" in parts else parts


class Evidence(NamedTuple):
    """All that a judgement rests on. The tensors may have one more axis in front, for several calls."""

    contract: Contract
    inputs: Tensors
    outputs: Tensors


class Bounded(NamedTuple):
    """Exact float64 values, and how far a kernel's may be from them. Where that is 0, the bits must agree."""

    value: torch.Tensor
    error: torch.Tensor | None = None  # None: 0 everywhere


class Comparison(NamedTuple):
    """float64 tensors of a piece's shape."""

    got: torch.Tensor
    expected: torch.Tensor
    allowed: torch.Tensor
    error: torch.Tensor
    ratio: torch.Tensor  # error ÷ allowed, and infinite for any other kind of miss


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def rounded_once(due: Bounded, output: torch.Tensor) -> Comparison:
    """The usual rule: the output is a value within the bound, rounded to the nearest of its dtype."""
    got, expected = output.double(), due.value
    carried = torch.zeros_like(expected) if due.error is None else due.error
    allowed = bound.stored(torch, expected.abs(), carried, dtype_name(output.dtype))
    error = (got - expected).abs_()
    ratio = error / allowed
    if carried.numel() and not carried.amin() > 0:
        # Only the same bits pass; one NaN is as good as another.
        exact = carried == 0
        allowed.masked_fill_(exact, 0.0)
        ratio.masked_fill_(exact, 0.0)
        if (differs := exact & (bits(got) != bits(expected))).any():
            ratio.masked_fill_(differs & ~(got.isnan() & expected.isnan()), math.inf)
    return Comparison(got, expected, allowed, error, ratio)


def _the_input(piece: Piece, evidence: Evidence) -> Bounded:
    return Bounded(evidence.inputs(piece).double())


@dataclass(frozen=True)
class Result:
    """One thing that a call must produce. It begins as `start`, and passes through the stages of `path`."""

    name: str
    holder: str  # the operand in which it ends
    shape: tuple[int, ...]  # as it is judged
    label: str = ""  # what a sentence calls it, if not by its name
    returned: bool = False  # a call hands it back, or leaves it in place
    start: Callable[[Piece, Evidence], Bounded] = _the_input
    path: tuple["Stage", ...] = ()
    maker: "Stage | None" = None  # the stage that works it out, if it is no input passing through
    rule: Callable[[Bounded, torch.Tensor], Comparison] = rounded_once
    gathered: Callable[[torch.Tensor], torch.Tensor] = lambda holder: holder  # from its holder to its shape
    unjudged: Callable[[Piece], torch.Tensor] | None = None  # true where it has no value
    least_piece: int = 0  # the elements that can only be worked out together
    made_from: int = 1  # how many elements of the inputs go into one of its own
    repeatable: bool = True  # the same call must give the same bits
    indirect: bool = False  # other results go into it, so a mistake is easier to read in those

    def through(self, stage: "Stage") -> Self:
        return replace(self, path=(*self.path, stage))

    def pieces(self, room: int) -> Iterator[Piece]:
        return pieces_of(self.name, self.shape, max(room // self.made_from, self.least_piece))

    def expected(self, piece: Piece, evidence: Evidence) -> Bounded:
        value = self.start(piece, evidence)
        for stage in self.path:
            value = stage.step(piece, value, evidence)
        return value

    def compare(self, piece: Piece, evidence: Evidence) -> Comparison:
        return self.compare_from(piece, self.start(piece, evidence), self.path, evidence)

    def compare_from(
        self, piece: Piece, due: Bounded, path: Sequence["Stage"], evidence: Evidence
    ) -> Comparison:
        given = due
        for stage in path:
            given, due = due, stage.step(piece, due, evidence)
        got, expected, allowed, error, ratio = self.rule(due, evidence.outputs(piece))
        if path:
            ratio = path[-1].tightened(given, got, ratio, evidence.contract)
        if self.unjudged:
            judged = ~self.unjudged(piece)
            got, error, ratio = got.where(judged, expected), error.where(judged, 0), ratio.where(judged, 0)
        return Comparison(got, expected, allowed, error, ratio.nan_to_num_(math.inf, math.inf))


class Stage:
    """Made for one case. Its tensors are worked out on `device`, and only when they are asked for."""

    name: ClassVar[str]  # of its spec
    follows: ClassVar[tuple[Follows, ...]] = ()  # the parts of a draw that it reads
    casts: ClassVar[bool] = False  # to another format, so that an input cannot hold its result
    mixes: ClassVar[bool] = False  # no element of its result stands for one of its input

    def __init__(self, case: Case, device: Device, draw: Draw) -> None:
        self.case, self.device, self.draw = case, device.tensors, draw

    def redrawn(self, device: Device, draw: Draw) -> "Stage":
        return type(self)(self.case, device, draw)

    def join(self, earlier: Sequence["Stage"]) -> None:
        """Called first, with the stages that run before it."""

    def settings(self) -> Mapping[str, float]:
        """The numbers that a kernel is given beside its operands."""
        return {}

    def operands(self, earlier: Mapping[str, Operand]) -> Iterable[Operand]:
        """Its own, and any that take the place of earlier ones."""
        return ()

    def results(self, earlier: Mapping[str, Result]) -> Iterable[Result]:
        """Likewise. Unless it says otherwise, q and k pass through it."""
        return [earlier[name].through(self) for name in ("q", "k")]

    def step(self, piece: Piece, given: Bounded, evidence: Evidence) -> Bounded:
        """The oracle. The error leaves out the final rounding, to the result's own dtype."""
        return given

    def tightened(
        self, given: Bounded, got: torch.Tensor, ratio: torch.Tensor, contract: Contract
    ) -> torch.Tensor:
        """As a result's last step: each element's error ÷ bound, with any rule that no bound expresses."""
        return ratio

    def gain(self, piece: Piece, given: Bounded, evidence: Evidence) -> torch.Tensor | float:
        """By how much an element of its result moves with the same element of its input, unless it mixes."""
        return 1.0

    def side_effects(
        self, tensors: Mapping[str, torch.Tensor], results: Mapping[str, Result], evidence: Evidence
    ) -> dict[Symptom, str]:
        """What a launch has wrongly done to its operands, beside writing the results."""
        return {}
