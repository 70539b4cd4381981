"""What a stage tells the rest of the harness. No spec imports torch, so the parent can read them all."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypeAlias

import msgspec

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
Changes: TypeAlias = dict[str, Any]  # new values of axes, or of options


class Impossible(Exception):
    """These values do not go together. A grid leaves the combination out."""


@dataclass(frozen=True, eq=False)
class Axis:
    """It annotates an attribute of a stage's axes, which gives the type and the default."""

    aliases: Mapping[str, str] = field(default_factory=dict)
    # A backend must accept this before it gets any value but the default. Unless given, it is the stage.
    feature: str = ""
    plainest: Any = None  # what a diagnosis shrinks it to, if not to the default
    words: str = ""  # for a failure that shows only away from the default
    tabulated: bool = False  # reports count the passes for each value
    drawn: bool = False  # a sample that leaves it open draws from all the values that a backend lists
    shared_with: tuple[str, ...] = ()  # the later stages that have this axis too
    # The rest is filled in from the attribute.
    stage: str = ""  # empty for those of the rotation, which every case has
    type: Any = None
    default: Any = None
    choices: tuple[Any, ...] = ()


TABULATED = Axis(tabulated=True)


class Spec:
    """A stage is on when the axis of its name is not "none". `case` has the attributes of `axes`."""

    name: ClassVar[str]  # of its folder too
    axes: ClassVar[type[msgspec.Struct]]
    causes: ClassVar[tuple[str, ...]]
    # Its operands and axes that a function may name, in groups that are passed or left out together.
    parameters: ClassVar[tuple[tuple[str, ...], ...]] = ()
    shares: ClassVar[tuple[str, ...]] = ()  # the parameters of another stage that it takes as its own
    places: ClassVar[tuple[str, ...]] = ()  # those of its parameters that say where each token stands
    # The terms of a contract that it obeys, each from its tightest value to its loosest.
    precision: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    limits: ClassVar[tuple[str, ...]] = ()  # the terms by which a kernel has less of its work judged
    casts_to: ClassVar[str] = ""  # a format so coarse that reports keep its errors apart
    differentiable: ClassVar[bool] = False
    like_a_copy: ClassVar[bool] = True  # moving its bytes is its cost, so a copy's time is the least

    def is_declared(self, options: Any) -> bool:
        """Whether a function has it by an option, whatever its parameters."""
        return False

    def fit(self, axes: dict[str, Any]) -> None:
        """Reset the axes that have no effect, or raise Impossible. Called only when the stage is on."""

    def takes(self, names: Collection[str], options: Any) -> dict[str, tuple[object, ...]]:
        """The axes' values for a function with these parameters. Raises ValueError if they do not fit."""
        return {}

    def redeclared(self, options: Any, causes: set[str], failing: Sequence[Any]) -> Iterator[list[Changes]]:
        """For each option that could explain these failures, its other values. "raised" counts as a cause."""
        yield from ()

    def moves_behind(self, case: Any) -> str:
        """The stage that it follows in this case, if it is not in its usual place."""
        return ""

    def ladders(self, case: Any) -> Mapping[str, tuple[str, ...]]:
        """The part of `precision` that makes a difference on this case."""
        return self.precision

    def has_weights(self, axes: Mapping[str, Any]) -> bool:
        """Whether it reads anything of one layer's own, which a server may rewrite."""
        return False

    def v_width(self, case: Any) -> int:
        """If it has a result for v, which no other stage reads: the width of that."""
        return 0

    def elements(self, case: Any) -> int:
        """Of its largest operand, if that can outgrow q and k."""
        return 0

    def work(self, case: Any) -> int:
        """What it adds to the cost of a case, in elements. A sample leaves out those that cost too much."""
        return 0
