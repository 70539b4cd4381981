"""What sets a group of failing cases apart from the passing ones."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rope_bench._cases import scaling
from rope_bench._cases.case import Case, element_count, is_partial

_MOST_CASES = 5000
_MOST_CLAUSES = 3
_BY_CHANCE = 0.002
_NAMED = (
    *("dtype", "pairing", "output_pairing", "layout", "out_layout", "source", "table_dtype"),
    *("positions", "scaling", "data", "context", "calls"),
)
_SIZES = ("heads", "k_heads", "seq", "batch", "rotary_dim", "head_dim")
_AMOUNTS: dict[str, Callable[[Case], float]] = {
    "tokens × heads": lambda case: case.batch * case.seq * case.heads,
    "the largest position": lambda case: scaling.context_length(case) - 1,
}


class _Clause(NamedTuple):
    words: str
    holds: Callable[[Case], bool]


_TRAITS = (
    _Clause("the tensor is empty", lambda case: not element_count(case)),
    _Clause("part of the head rotates", is_partial),
    _Clause("the whole head rotates", lambda case: not is_partial(case)),
    _Clause("the span does not start at channel 0", lambda case: case.rotary_start > 0),
    _Clause("it works in place", lambda case: case.inplace),
    _Clause("it works out of place", lambda case: not case.inplace),
    _Clause("conjugate is true", lambda case: case.conjugate),
    _Clause("it runs backward", lambda case: case.backward),
    _Clause("there are several position axes", lambda case: case.sections != "none"),
    _Clause("the magnitude is not 1", lambda case: scaling.frequencies(case)[1] != 1),
    _Clause("k_heads differs from heads", lambda case: case.k_heads not in (0, case.heads)),
    _Clause("base is not 10000", lambda case: case.base != 10000),
    _Clause("the table has spare rows", lambda case: case.spare_rows > 0),
    _Clause("the table has no spare rows", lambda case: not case.spare_rows),
)


def condition(failing: Sequence[Case], passing: Sequence[Case]) -> str:
    """ "only when ...": true of every failure, and of few passes. Empty if nothing stands out."""
    if all(map(element_count, failing)):
        passing = [case for case in passing if element_count(case)]
    if not passing:
        return "in every case"
    remaining = list(passing[:: 1 + len(passing) // _MOST_CASES])
    clauses = [clause for clause in _clauses(failing) if all(map(clause.holds, failing))]
    chosen: list[str] = []
    while remaining and clauses and len(chosen) < _MOST_CLAUSES:
        # The first of equals wins, and the plainest clauses come first.
        kept, best = min(
            ((list(filter(c.holds, remaining)), c) for c in clauses), key=lambda item: len(item[0])
        )
        share = (len(kept) + len(failing)) / (len(remaining) + len(failing))
        if len(kept) > 0.6 * len(remaining) or share ** len(failing) > _BY_CHANCE:
            break
        chosen.append(best.words)
        remaining = kept
    return f"only when {' and '.join(chosen)}" if chosen else ""


def _clauses(failing: Sequence[Case]) -> Iterator[_Clause]:
    yield from _TRAITS
    for axis in _NAMED:
        if len(values := sorted({getattr(case, axis) for case in failing})) <= 3:
            yield _about(axis, f"is {' or '.join(values)}", values.__contains__)
    for axis, plain in (("layout", "contiguous"), ("scaling", "none"), ("positions", "sequence")):
        yield _about(axis, f"is not {plain}", plain.__ne__)
    for axis in _SIZES:
        for step in (2, 4, 8, 16, 32, 64, 128):
            words = "is odd" if step == 2 else f"is not a multiple of {step}"
            yield _about(axis, words, lambda n, step=step: n % step != 0)
        yield _about(axis, "is not a power of two", lambda n: n & (n - 1) != 0)
    for name in (*_SIZES, *_AMOUNTS):
        amounts = [_value(case, name) for case in failing]
        low, high = min(amounts), max(amounts)
        if low == high:
            yield _about(name, f"is {low:,}", lambda n, low=low: n == low)
        yield _about(name, f"is {low:,} or more", lambda n, low=low: n >= low)
        yield _about(name, f"is {high:,} or less", lambda n, high=high: n <= high)


def _value(case: Case, name: str) -> float:
    value: float = _AMOUNTS[name](case) if name in _AMOUNTS else getattr(case, name)
    return value


def _about(name: str, words: str, test: Callable[..., bool]) -> _Clause:
    return _Clause(f"{name} {words}", lambda case: test(_value(case, name)))
