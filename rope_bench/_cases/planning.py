"""From grids and what a backend supports to the cases that it runs."""

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rope_bench._cases.case import AXES, INDEXED_TABLES, OPT_IN_AXES, Case
from rope_bench._cases.grid import Axes, Grid
from rope_bench._cases.positions import axes_agree
from rope_bench._cases.resolve import Impossible, resolve, vary
from rope_bench._cases.spelling import CHOICES
from rope_bench._errors import NotDeclared, Refusal, UsageError

_CANDIDATES_PER_CASE = 3
_DRAWS_PER_CASE = 100
_MIN_DRAWS = 3000
_REFUSALS_HEARD = 200
_MOST_TOKENS_LOOKED_AT = 2**24  # planning comes before the check that a case fits in memory


class Planned(NamedTuple):
    case: Case
    grid: str
    unsupported: Refusal | None


@dataclass(frozen=True)
class Scope:
    """What one backend can run."""

    device_kind: str
    axes: Mapping[str, Sequence[object]]
    takes_k: bool
    predicate: Callable[[Case], str | None]
    accepts: Collection[str] = ()
    interpreted: bool = False

    def why_unsupported(self, case: Case) -> Refusal | None:
        for axis, allowed in self.axes.items():
            if getattr(case, axis) not in allowed:
                return NotDeclared(f"does not take {axis} = {getattr(case, axis)}")
        for axis, known in OPT_IN_AXES.items():
            if (value := getattr(case, axis)) != known.default and not self.opts_in(axis, value):
                return NotDeclared(f"does not accept the feature {known.feature_of(value)}")
        reason = self.predicate(case)
        return reason if reason is None or isinstance(reason, Refusal) else Refusal(reason)

    def opts_in(self, axis: str, value: object) -> bool:
        feature = AXES[axis].feature_of(value)
        return not feature or feature in self.accepts or value in self.axes.get(axis, ())

    def supports(self, case: Case | None) -> bool:
        return case is not None and self.why_unsupported(case) is None


def plan(grids: Iterable[Grid], scope: Scope) -> list[Planned]:
    """The same on every machine for the same scope. A case that two grids make belongs to the first."""
    planned: dict[Case, Planned] = {}
    for grid in grids:
        if grid.device in (None, scope.device_kind) and not (grid.compiled and scope.interpreted):
            axes = _all_axes(grid, scope)
            seed = grid.seed or grid.name
            parts = (
                [({**axes, grid.each: (v,)}, f"{seed} {v}") for v in axes[grid.each]]
                if grid.each
                else [(axes, seed)]
            )
            cases = itertools.chain.from_iterable(
                _sampled(own, part, grid.sample, scope) if grid.sample else _crossed(part)
                for part, own in parts
            )
            for case in (_with_distinct_axes(case, scope) for case in cases) if grid.distinct_axes else cases:
                if case not in planned:
                    planned[case] = Planned(case, grid.name, scope.why_unsupported(case))
    return list(planned.values())


def _with_distinct_axes(case: Case, scope: Scope) -> Case:
    if case.batch * case.seq > _MOST_TOKENS_LOOKED_AT or not axes_agree(case):
        return case
    others = (vary(case, positions="scattered", seq=case.seq + more) for more in range(4))
    return next(
        (other for other in others if other and scope.supports(other) and not axes_agree(other)), case
    )


def refusals_of(grid: Grid, scope: Scope) -> list[Refusal | None]:
    """What the backend says to some of a grid's cases."""
    axes = _narrowed(_all_axes(grid, scope), scope)
    drawn = itertools.islice(_shuffled(axes, grid.name), _REFUSALS_HEARD) if all(axes.values()) else ()
    return [scope.why_unsupported(case) for case in _possible(drawn)]


def refuse_impossible(grids: Sequence[Grid], axes: Iterable[str] | None = None) -> None:
    """Raise UsageError for a listed value that is in no case, as it would go untested unnoticed."""
    for axis in axes if axes is not None else grids[0].axes:
        for value in dict.fromkeys(grids[0].axes[axis]):
            trials = (
                {"source": source} | values
                for source in ("position-table", "angles")
                for grid in grids
                for values in itertools.islice(_shuffled(grid.with_axes({axis: (value,)}).axes, ""), 500)
            )
            if (reason := _why_none_resolves(trials)) is not None:
                place = f"{grids[0].origin}: grid {grids[0].name!r}: " if axes is None else ""
                raise UsageError(f"{place}{reason}")


def _why_none_resolves(trials: Iterable[Mapping[str, Any]]) -> str | None:
    reason = None
    for values in trials:
        try:
            resolve(values)
        except Impossible as error:
            reason = str(error)
        else:
            return None
    return reason


def _all_axes(grid: Grid, scope: Scope) -> Axes:
    """The grid's `prefer` is dropped if the backend then supports some of its cases, and else none."""
    preferred, plain = ({**_open_axes(g, scope), **grid.axes} for g in (grid, replace(grid, prefer={})))
    if grid.sample or preferred == plain or any(map(scope.supports, _crossed(preferred))):
        return preferred
    return plain if any(map(scope.supports, _crossed(plain))) else preferred


def _open_axes(grid: Grid, scope: Scope) -> Axes:
    """An axis that a grid leaves open takes the grid's preference, or else the backend's first choice."""
    listed = grid.axes
    chosen: dict[str, tuple[object, ...]] = {
        axis: (allowed[0],) for axis, allowed in scope.axes.items() if allowed
    }
    if len(scope.axes.get("output_pairing", ())) != 1:
        chosen.pop("output_pairing", None)
    wants_positions = any(
        value not in ("sequence", "none")
        for axis in ("positions", "sections")
        for value in listed.get(axis, ())
    )
    if wants_positions:
        sources = scope.axes.get("source", CHOICES["source"])
        by_position = [source for source in sources if source not in INDEXED_TABLES]
        chosen["source"] = tuple(by_position[:1] or sources[:1])
    taken = {axis: v for axis, v in grid.prefer.items() if v in scope.axes.get(axis, (v,))}
    return chosen | {axis: (v,) for axis, v in taken.items() if scope.opts_in(axis, v)}


def _crossed(axes: Axes) -> Iterator[Case]:
    return _possible(dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _possible(combinations: Iterable[Mapping[str, Any]]) -> Iterator[Case]:
    for values in combinations:
        try:
            yield resolve(values)
        except Impossible:
            continue


def _shuffled(axes: Axes, seed: str, wanted: int = 0) -> Iterator[dict[str, Any]]:
    """Combinations in random order: each once if they are few, otherwise drawn without end."""
    # random() is the one method whose sequence Python promises to keep.
    draw = random.Random(seed).random
    if math.prod(map(len, axes.values())) <= max(wanted, _MIN_DRAWS):
        for values in sorted(itertools.product(*axes.values()), key=lambda _: draw()):
            yield dict(zip(axes, values, strict=True))
        return
    while True:
        yield {axis: values[int(draw() * len(values))] for axis, values in axes.items()}


def _narrowed(axes: Axes, scope: Scope) -> Axes:
    def allowed(axis: str, value: Any) -> bool:
        if axis not in scope.axes or (axis, value) == ("output_pairing", "same"):
            return True
        return (value.partition("{")[0] if axis == "scaling" else value) in scope.axes[axis]

    narrowed = {axis: tuple(v for v in values if allowed(axis, v)) for axis, values in axes.items()}
    return narrowed if scope.takes_k else narrowed | {"k_heads": (0,)}


def _sampled(seed: str, listed: Axes, limit: int, scope: Scope) -> list[Case]:
    """Supported cases that cover each value, then each two values together, as far as `limit` allows."""
    axes = _narrowed(dict(sorted(listed.items())), scope)
    if not all(any(scope.opts_in(axis, value) for value in values) for axis, values in axes.items()):
        return []
    varied = [axis for axis, values in axes.items() if len(set(values)) > 1]
    candidates: dict[Case, list[tuple[str, Any]]] = {}
    for values in itertools.islice(_shuffled(axes, seed, limit), max(limit * _DRAWS_PER_CASE, _MIN_DRAWS)):
        try:
            case = resolve(values)
        except Impossible:
            continue
        if scope.supports(case):
            candidates.setdefault(case, [(axis, values[axis]) for axis in varied])
            if len(candidates) >= limit * _CANDIDATES_PER_CASE:
                break
    chosen: dict[Case, None] = {}
    for strength in (1, 2):
        covered = {part for case in chosen for part in itertools.combinations(candidates[case], strength)}
        for case, settings in candidates.items():
            if not covered.issuperset(parts := list(itertools.combinations(settings, strength))):
                covered.update(parts)
                chosen[case] = None
    # A backend that takes a part of the grid needs only that part of the cases.
    sizes = [count for values in listed.values() if (count := len(set(values))) > 1]
    all_pairs = sum(a * b for a, b in itertools.combinations(sizes, 2))
    share = len(covered) / all_pairs if all_pairs else 1.0
    return list(chosen | dict.fromkeys(candidates))[
        : min(limit, max(1, len(chosen), math.ceil(limit * share)))
    ]
