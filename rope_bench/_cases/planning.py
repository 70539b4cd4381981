"""From grids and what a backend supports to the cases that it runs."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rope_bench._cases.case import AXES, INDEXED_TABLES, Case
from rope_bench._cases.crossing import crossed_in_threes
from rope_bench._cases.grid import Axes, Grid
from rope_bench._cases.resolve import Impossible, resolve
from rope_bench._cases.sampling import possible, sampled, shuffled, with_distinct_axes
from rope_bench._cases.scope import Scope
from rope_bench._cases.spelling import CHOICES
from rope_bench._cases.steering import suggestions
from rope_bench._errors import Refusal, UsageError

_REFUSALS_HEARD = 200
_VARIANTS_SHARE = 1 / 2  # of a sample: what all of a function's other variants add to it


class Planned(NamedTuple):
    case: Case
    grid: str
    unsupported: Refusal | None
    needs: tuple[str, ...] = ()  # those of a model that it meets


def plan(grids: Iterable[Grid], scope: Scope, every_variant: bool = True) -> list[Planned]:
    """The same on every machine for the same scope. A case that two grids make belongs to the first."""
    planned: dict[Case, Planned] = {}
    met: set[str] = set()
    for grid in grids:
        if not applies(grid, scope) or (grid.spare and grid.need in met):
            continue
        for case in _cases(grid, scope, every_variant):
            known = planned.get(case) or Planned(case, grid.name, scope.why_unsupported(case))
            if grid.need and not known.unsupported:
                known = known._replace(needs=(*known.needs, grid.need))
                met.add(grid.need)
            planned[case] = known
    return list(planned.values())


def applies(grid: Grid, scope: Scope) -> bool:
    if grid.only and grid.only not in scope.kinds:
        return False
    if grid.steer and not suggestions(scope.constants, grid.steer):
        return False
    return grid.device in (None, scope.device_kind) and not (grid.compiled and scope.interpreted)


def _cases(grid: Grid, scope: Scope, every_variant: bool) -> list[Case]:
    """A function's first variant that can run the grid gets it in full."""
    variants = _variants(grid, scope)
    for number, variant in enumerate(variants):
        if any(map(variant.supports, cases := _own_cases(grid, variant))):
            later = variants[number + 1 :] if every_variant and "omitted" not in grid.prefer else []
            for other in later:
                cases += filter(other.supports, _own_cases(grid, other, _VARIANTS_SHARE / len(later)))
            return cases
    return [] if grid.sample else _own_cases(grid, variants[0])


def _variants(grid: Grid, scope: Scope) -> list[Scope]:
    variants = [scope, *scope.variants.values()]
    if "omitted" in grid.axes:
        return [variant for variant in variants if variant.omitted in grid.axes["omitted"]] or [scope]
    return sorted(variants, key=lambda variant: variant.omitted != grid.prefer.get("omitted", scope.omitted))


def _own_cases(grid: Grid, scope: Scope, share: float = 1.0) -> list[Case]:
    axes = _all_axes(grid, scope)
    if not grid.sample:
        return list(_crossed(axes))
    if not all(scope.narrowed(axes).values()):
        return []
    seed, limit = (grid.seed or grid.name) + scope.omitted, math.ceil(grid.sample * share)
    parts = {f"{seed} {v}": {**axes, grid.each: (v,)} for v in axes[grid.each]} if grid.each else {seed: axes}
    cases = []
    for own_seed, part in parts.items():
        if grid.budget:
            suggested = suggestions(scope.constants, grid.steer)
            cases += crossed_in_threes(own_seed, part, limit, int(grid.budget * share), scope, suggested)
        else:
            cases += sampled(own_seed, part, limit, scope)
    return [with_distinct_axes(case, scope) for case in cases]


def refusals_of(grid: Grid, scope: Scope) -> list[Refusal | None]:
    """What the backend says to some of a grid's cases."""
    refusals = []
    for variant in _variants(grid, scope):
        listed = _all_axes(grid, variant)
        # An axis of which it takes no value stays, so that it says so.
        axes = {axis: values or listed[axis] for axis, values in variant.narrowed(listed).items()}
        drawn = itertools.islice(shuffled(axes, grid.name), _REFUSALS_HEARD)
        refusals += [variant.why_unsupported(case) for case in possible(drawn)]
    return refusals


def refuse_impossible(grids: Sequence[Grid], axes: Iterable[str] | None = None) -> None:
    """Raise UsageError for a listed value that is in no case, as it would go untested unnoticed."""
    for axis in axes if axes is not None else grids[0].axes:
        for value in dict.fromkeys(grids[0].axes[axis]):
            trials = (
                {"source": source} | values
                for source in ("position-table", "angles")
                for grid in grids
                for values in itertools.islice(shuffled(grid.with_axes({axis: (value,)}).axes, ""), 500)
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
    listed = grid.axes.get("omitted", (scope.omitted,))
    omitted = (scope.omitted,) if scope.omitted in listed else listed
    preferred, plain = (
        {**_open_axes(g, scope), **grid.axes, **scope.fixed, "omitted": omitted}
        for g in (grid, replace(grid, prefer={}))
    )
    if grid.sample or preferred == plain or any(map(scope.supports, _crossed(preferred))):
        return preferred
    return plain if any(map(scope.supports, _crossed(plain))) else preferred


def _open_axes(grid: Grid, scope: Scope) -> Axes:
    """An axis that a grid leaves open takes the grid's preference, or else the backend's first choice."""
    chosen: dict[str, tuple[object, ...]] = {axis: (own[0],) for axis, own in scope.axes.items() if own}
    if grid.sample:
        chosen |= {axis: tuple(scope.axes[axis]) for axis in chosen if AXES[axis].drawn}
    if len(scope.axes.get("output_pairing", ())) != 1:
        chosen.pop("output_pairing", None)
    if {*grid.axes.get("positions", ()), *grid.axes.get("sections", ())} - {"sequence", "none"}:
        sources = scope.axes.get("source", CHOICES["source"])
        by_position = [source for source in sources if source not in INDEXED_TABLES]
        chosen["source"] = tuple(by_position[:1] or sources[:1])
    taken = {axis: v for axis, v in grid.prefer.items() if v in scope.axes.get(axis, (v,))}
    return chosen | {axis: (v,) for axis, v in taken.items() if scope.opts_in(axis, v)}


def _crossed(axes: Axes) -> Iterator[Case]:
    return possible(dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
