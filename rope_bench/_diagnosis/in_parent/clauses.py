"""Things that can be said of a case, in words and as a test."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, contains, eq, ge, le, ne
from typing import Any, NamedTuple

from rope_bench._cases import scaling
from rope_bench._cases.case import AXES, FREEZING, Case, element_count, is_sparse
from rope_bench._operands.layouts import place

NAMED_AXES = [name for name, axis in AXES.items() if axis.choices and isinstance(axis.default, str)]
WORDED_AXES = {name: axis for name, axis in AXES.items() if axis.words}
SIZES = ("heads", "k_heads", "seq", "batch", "rotary_dim", "head_dim")
_NEAR_AN_EDGE = 1.01
_Measure = Callable[[Case], Any]


class Clause(NamedTuple):
    words: str
    holds: Callable[[Case], bool]
    amount: _Measure | None = None  # for "N or more": what is measured, and the axis that changes it
    axis: str = ""


def _clause(words: str, measure: _Measure, compare: Callable[[Any, Any], Any], value: object) -> Clause:
    return Clause(words, lambda case: bool(compare(measure(case), value)))


def _span(case: Case) -> int:
    return max(view.end for _, view in place(case, case.layout).values())


_TRAITS = (
    Clause("the tensor is empty", lambda case: not element_count(case)),
    Clause("an offset passes 2^31 elements", lambda case: is_sparse(case) or _span(case) > 2**31),
    Clause("part of the head rotates", lambda case: case.partial),
    Clause("the whole head rotates", lambda case: not case.partial),
    Clause("the span does not start at channel 0", lambda case: case.rotary_start > 0),
    Clause("it runs backward", lambda case: case.backward),
    Clause("it works in place", lambda case: case.inplace),
    Clause("it works out of place", lambda case: not case.inplace),
    Clause("conjugate is true", lambda case: case.conjugate),
    Clause("grad is off", lambda case: case.context in ("no-grad", "inference")),
    Clause("some inputs are frozen", lambda case: case.context in FREEZING),
    Clause("there are several position axes", lambda case: case.sections != "none"),
    Clause("there are two position axes", lambda case: scaling.axis_count(case) == 2),
    Clause("sections alternate", lambda case: case.sections.startswith("alternating")),
    Clause("the magnitude is not 1", lambda case: scaling.frequencies(case)[1] != 1),
    Clause("k has fewer heads than q", lambda case: case.k_heads < case.heads),
    Clause("k_heads differs from heads", lambda case: case.k_heads != case.heads),
    *(_clause(axis.words, attrgetter(name), ne, axis.default) for name, axis in WORDED_AXES.items()),
    Clause("base is not 10000", lambda case: case.base != 10000),
    Clause("the table has spare rows", lambda case: case.spare_rows > 0),
    Clause("the table has no spare rows", lambda case: not case.spare_rows),
    Clause("the output's strides differ from the input's", lambda case: case.out_layout != "same"),
)


def _head_counts(case: Case) -> tuple[int, int]:
    """A kernel meets both, whichever of q and k has it."""
    return case.heads, case.k_heads or case.heads


# Each with the axis that changes it; none for whichever sets the largest position.
_AMOUNTS: dict[str, tuple[_Measure, str]] = {
    "the head count": (lambda case: max(_head_counts(case)), "heads"),
    **{axis: (attrgetter(axis), axis) for axis in SIZES},
    "batch × seq": (lambda case: case.batch * case.seq, "seq"),
    "batch × seq × heads": (lambda case: case.batch * case.seq * case.heads, "seq"),
    "batch × seq × heads × head_dim": (
        lambda case: case.batch * case.seq * case.heads * case.head_dim,
        "seq",
    ),
    "the largest position": (lambda case: scaling.context_length(case) - 1, ""),
}


def clauses_true_of(cases: Sequence[Case]) -> list[Clause]:
    """The plainest first."""
    every = (*_TRAITS, *_by_name(cases), *_by_remainder(), *_by_size(cases))
    return [clause for clause in every if all(map(clause.holds, cases))]


def _by_name(cases: Sequence[Case]) -> Iterator[Clause]:
    for name in sorted(set.intersection(*(set(case.omitted.split("+")) for case in cases)) - {""}):
        yield _clause(f"{name} is left out", lambda case: case.omitted.split("+"), contains, name)
    for axis in NAMED_AXES:
        if len(values := sorted({getattr(case, axis) for case in cases})) <= 4:
            words = f"{axis} is {' or '.join(values)}"
            yield _clause(words, attrgetter(axis), lambda value, values: value in values, values)
    for axis, plain in (("layout", "contiguous"), ("scaling", "none"), ("positions", "sequence")):
        yield _clause(f"{axis} is not {plain}", attrgetter(axis), ne, plain)
    for key in scaling.PARAMETER_TYPES:
        yield _clause(f"{key} is given", attrgetter("scaling_parameters"), contains, f'"{key}"')


def _by_remainder() -> Iterator[Clause]:
    def alone(axis: str) -> _Measure:
        return lambda case: (getattr(case, axis),)

    for name, measure in (*((axis, alone(axis)) for axis in SIZES), ("a head count", _head_counts)):
        for step in (2, 4, 8, 16, 32, 64, 128):
            words = "is odd" if step == 2 else f"is not a multiple of {step}"
            yield _clause(f"{name} {words}", measure, lambda sizes, step: any(n % step for n in sizes), step)
        words = f"{name} is not a power of two"
        yield _clause(words, measure, lambda sizes, _: any(n & (n - 1) for n in sizes), None)


def _by_size(cases: Sequence[Case]) -> Iterator[Clause]:
    for name, (measure, axis) in _AMOUNTS.items():
        low, high = min(map(measure, cases)), max(map(measure, cases))
        if low == high:
            yield _clause(f"{name} is {low:,}", measure, eq, low)
        least = _down_to_an_edge(low)
        yield _clause(f"{name} is {least:,} or more", measure, ge, least)._replace(amount=measure, axis=axis)
        if high <= 2:
            yield _clause(f"{name} is {high} or less", measure, le, high)


def _down_to_an_edge(least: int) -> int:
    """Just past a power of two, the sizes between may have passed by luck, or not have been possible."""
    edge = 2 ** max(least.bit_length() - 1, 0) + 1
    return edge if edge < least <= edge * _NEAR_AN_EDGE else least
