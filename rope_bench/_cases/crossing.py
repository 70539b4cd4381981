"""Cases that show each three of a grid's values together, within a budget of work.

A kernel's special path is taken when a few facts hold at once. So every value is placed first, then every
two, then every three, the cheapest first. The axes that a combination leaves open take whichever values
show the most new combinations for the least work.
"""

import contextlib
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from rope_bench._cases.case import Case, all_axes, element_count, stage_work
from rope_bench._cases.grid import Axes
from rope_bench._cases.resolve import Impossible, has_value, resolve
from rope_bench._cases.scaling import table_entries
from rope_bench._cases.scope import Scope
from rope_bench._cases.steering import ELEMENTS, Rank, Suggestion

_Values: TypeAlias = dict[str, Any]
_Part: TypeAlias = tuple[int, ...]  # of a case: the numbers of its settings, in rising order

_SIZES = ("batch", "seq", "heads", "head_dim")
_COSTLY = (*_SIZES, "k_heads", "max_position", ELEMENTS)
_WORK_OF_A_CASE = 2**16  # what the smallest case costs, in elements
_LARGEST_SHARE = 1 / 8  # of the budget, for one case
_MOST_TOKENS = 2**15  # in a batch of long sequences
_OPTIONS, _DRAWS = 3, 12  # for one combination: how many cases are compared, and how many may be drawn
_DRAWS_PER_CASE = 24  # over the whole grid, which ends the search among combinations that nothing supports
# The lowest rank of the values that a round places, and how many of them together.
_ROUNDS = (
    (Rank.MAJOR, 1),
    (Rank.HINTED, 2),
    (Rank.HINTED, 3),
    (Rank.MINOR, 1),
    (Rank.MAJOR, 2),
    (Rank.MAJOR, 3),
    (Rank.MINOR, 2),
)
_MOST_IN_THREES = 64  # of the suggested values
# An interpreter pays for each program, and a kernel may launch one for each token.
_INTERPRETED_SHARE, _WORK_OF_AN_INTERPRETED_TOKEN = 1 / 8, 2**12


def crossed_in_threes(
    seed: str, axes: Axes, limit: int, budget: int, scope: Scope, suggested: Sequence[Suggestion] = ()
) -> list[Case]:
    """With suggestions, only the combinations that hold one of them."""
    if scope.interpreted:
        limit, budget = (math.ceil(amount * _INTERPRETED_SHARE) for amount in (limit, budget))
    crossing = _Crossing(seed, axes, scope, suggested, budget, limit)
    draws_left = limit * _DRAWS_PER_CASE
    for part in crossing.wanted():
        draws_left -= crossing.place(part)
        if len(crossing.cases) == limit or draws_left <= 0:
            break
    return list(crossing.cases)


class _Crossing:
    def __init__(
        self, seed: str, axes: Axes, scope: Scope, suggested: Sequence[Suggestion], budget: int, limit: int
    ) -> None:
        self._scope, self._draw = scope, random.Random(seed).random
        self._left, self._largest = budget, budget * _LARGEST_SHARE
        self._usual = max(budget // limit, 2 * _WORK_OF_A_CASE)
        self._plain = {ELEMENTS: (0,), **scope.narrowed(dict(sorted(axes.items())))}
        # A share of 1.0 equals a count of 1, so the type tells settings apart too.
        listed = {(axis, v, type(v)): None for axis, values in self._plain.items() for v in values}
        taken = (s for s in suggested if s.value in scope.narrowed({s.axis: (s.value,)})[s.axis])
        steered = {(s.axis, s.value, type(s.value)): s for s in sorted(taken, key=lambda s: s.rank)}
        every = [key for key in listed | steered if key != (ELEMENTS, 0, int)]
        counts = {axis: sum(key[0] == axis for key in every) for axis, _, _ in every}
        keys = [key for key in every if counts[key[0]] > 1 or key in steered]
        self._settings = [key[:2] for key in keys]
        self._numbers = {key: number for number, key in enumerate(keys)}
        self._suggested = {self._numbers[key]: suggestion for key, suggestion in steered.items()}
        self._steered = bool(suggested)
        self._ranks = self._ranked([number for key, number in self._numbers.items() if key not in listed])
        self._choices = {
            axis: [*self._plain.get(axis, ()), *(key[1] for key in steered if key[0] == axis)]
            for axis in dict.fromkeys((*self._plain, *counts))
        }
        self._costly_counts = {
            axis: [v for v in self._choices[axis] if isinstance(v, int)]
            for axis in _COSTLY
            if axis in self._choices
        }
        self._least = {axis: min(self._plain[axis]) for axis in _COSTLY if self._plain.get(axis)}
        if set(self._plain.get("source", ())) == {"position-table"}:
            self._least["source"] = "position-table"
        self._covered, self._hopeless = set[_Part](), set[_Part]()
        self.cases: dict[Case, None] = {}

    def _ranked(self, added: Sequence[int]) -> list[Rank]:
        """For each setting. One that the grid lists itself is crossed as soon as any."""
        ranks = [Rank.HINTED] * len(self._settings)
        best_first = sorted(added, key=lambda number: (-self._suggested[number].rank, self._draw()))
        for place, number in enumerate(best_first):
            ranks[number] = self._suggested[number].rank if place < _MOST_IN_THREES else Rank.MINOR
        return ranks

    def wanted(self) -> Iterator[_Part]:
        """Each is looked at only after those before it were placed."""
        for least, size in _ROUNDS:
            numbers = [number for number, rank in enumerate(self._ranks) if rank >= least]
            parts = (part for part in itertools.combinations(numbers, size) if part not in self._covered)
            for part in sorted(filter(self._is_sought, parts), key=self._urgency):
                within = (sub for count in range(1, size) for sub in itertools.combinations(part, count))
                if part not in self._covered and self._hopeless.isdisjoint(within):
                    yield part

    def _is_sought(self, part: _Part) -> bool:
        if self._steered and self._suggested.keys().isdisjoint(part):
            return False
        return len({self._settings[number][0] for number in part}) == len(part)

    def _urgency(self, part: _Part) -> tuple[int, int, float]:
        """Chance seldom brings several constants together."""
        distinct = len({self._suggested[number].constant for number in part if number in self._suggested})
        return -distinct, (self._least_work(part) // (4 * self._usual)).bit_length(), self._draw()

    def _least_work(self, part: _Part) -> int:
        values = self._least.copy()
        values.update([self._settings[number] for number in part])
        return max(int(_rough_work(values)), _WORK_OF_A_CASE)

    def place(self, part: _Part) -> int:
        """Add the best of a few cases that hold these settings. Returns how many were drawn."""
        fixed, draws = dict(self._settings[number] for number in part), 0
        options: list[tuple[Case, set[_Part]]] = []
        affordable = self._least_work(part) <= min(self._left, self._largest)
        while affordable and len(options) < _OPTIONS and draws < _DRAWS:
            values, draws = self._completed(fixed), draws + 1
            with contextlib.suppress(Impossible):
                case = resolve(_grown(values, fixed))
                if self._fits(case) and set(part) <= set(shown := self._shown(case, values)):
                    threes = itertools.combinations([n for n in shown if self._ranks[n] > Rank.MINOR], 3)
                    ones, twos = itertools.combinations(shown, 1), itertools.combinations(shown, 2)
                    options.append((case, {*ones, *twos, *threes} - self._covered))
        if not options:
            self._hopeless.add(part)
            return draws
        case, new = max(options, key=lambda option: len(option[1]) / (self._work(option[0]) + self._usual))
        self._covered |= new
        self._left -= self._work(case)
        self.cases[case] = None
        return draws

    def _completed(self, fixed: _Values) -> _Values:
        """Random values for the other axes. Costly ones are drawn again, lower, until they add little."""
        values = {axis: self._one_of(choices) for axis, choices in self._choices.items()} | fixed
        while _rough_work(values) > self._usual:
            lower = {
                axis: smaller
                for axis, counts in self._costly_counts.items()
                if axis not in fixed and (smaller := [count for count in counts if count < values[axis]])
            }
            if not lower:
                break
            axis = self._one_of(list(lower))
            values[axis] = self._one_of(lower[axis])
        return values

    def _one_of(self, choices: Sequence[Any]) -> Any:
        return choices[int(self._draw() * len(choices))]

    def _fits(self, case: Case) -> bool:
        if min(case.batch, case.seq) > 2 and case.batch * case.seq > _MOST_TOKENS:
            return False
        return self._work(case) <= min(self._left, self._largest) and self._scope.supports(case)

    def _shown(self, case: Case, values: _Values) -> list[int]:
        """The settings that took effect."""
        row = all_axes(case) | {ELEMENTS: values[ELEMENTS]}
        if row["max_position"] > values.get("max_position", 0):
            row["max_position"] = values.get("max_position")  # a long prompt reaches further still
        keys = [(axis, value, type(value)) for axis, value in values.items()]
        return sorted(self._numbers[key] for key in keys if key in self._numbers and has_value(row, *key[:2]))

    def _work(self, case: Case) -> int:
        tokens = case.batch * case.seq if self._scope.interpreted else 0
        elements = element_count(case) + table_entries(case) // 2 + stage_work(case)
        return _WORK_OF_A_CASE + elements + tokens * _WORK_OF_AN_INTERPRETED_TOKEN


def _rough_work(values: _Values) -> float:
    tokens = values.get("batch", 1) * values.get("seq", 1)
    heads, keys, width = values.get("heads", 1), values.get("k_heads", 0), values.get("head_dim", 1)
    elements = tokens * (heads + (keys * heads if isinstance(keys, float) else keys)) * width
    rows = values.get("max_position", 0) if values.get("source") == "position-table" else 0
    return float(max(elements, values[ELEMENTS]) + rows * width / 4)


def _grown(values: _Values, fixed: _Values) -> _Values:
    """The open sizes grown to fit the others, and without `elements`, which a longer axis has met."""
    axes = {axis: value for axis, value in values.items() if axis != ELEMENTS}
    keys, span = axes.get("k_heads", 0), axes.get("rotary_dim", 1.0)
    if "heads" in axes and "heads" not in fixed:
        group = round(1 / keys) if isinstance(keys, float) else 1
        axes["heads"] = max(-(-axes["heads"] // group) * group, int(keys))
    if axes.get("heads", keys) < keys:
        raise Impossible("no model has more key heads than query heads")
    if "head_dim" in axes and "head_dim" not in fixed and axes["head_dim"] < span:
        axes["head_dim"] = 2 * span
    if values[ELEMENTS]:
        axis = next(axis for axis in _SIZES if axis not in fixed)
        others = math.prod(axes.get(other, 1) for other in _SIZES if other != axis)
        axes[axis] = max(axes.get(axis, 1), values[ELEMENTS] // max(others, 1) + 1)
    return axes
