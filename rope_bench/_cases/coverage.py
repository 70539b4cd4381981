"""What a backend is never given in a run, and why. The names are stored; reports put them in plain words."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rope_bench._cases.case import AXES, Case, all_axes
from rope_bench._cases.grid import Grid
from rope_bench._cases.planning import Planned, applies, refusals_of
from rope_bench._cases.planning import plan as plan_of
from rope_bench._cases.resolve import has_value, vary
from rope_bench._cases.scope import Scope
from rope_bench._cases.suite import load_suite
from rope_bench._errors import Assumed, NotDeclared, OtherForm, OutsideWhen, Refusal
from rope_bench._wording import (
    BY_BACKEND,
    IN_ANOTHER_SUITE,
    LEFT_OUT,
    NEEDS_A_GPU,
    NOT_DECLARED,
    OUTSIDE_WHEN,
    axis_setting,
)

_CASES_TRIED, _REMEDIES_TRIED = 24, 4
_WITH_K = "q and k in one call"
_STANDARD = "the corner cases and vast sizes of `-s standard`"


class _Trait(NamedTuple):
    name: str
    holds: Callable[[Case], bool]
    ways: list[dict[str, Any]]  # changes that give a case the trait


def _value(name: str, axis: str, value: object, *company: dict[str, Any]) -> _Trait:
    ways = [changes | {axis: value} for changes in ({}, *company)]
    return _Trait(name, lambda case: getattr(case, axis) == value, ways)


_BY_POSITION = [{"source": source, "positions": "scattered"} for source in ("position-table", "angles")]
_SCALINGS = ("linear", "dynamic", "yarn", "longrope", "llama3")
_HALF = {"pairing": "half", "output_pairing": "half"}
_RESULTS = ({"out_layout": "contiguous"}, {"inplace": True})
_TRAITS = (
    *(_value(dtype, "dtype", dtype, {"table_dtype": "float32"}) for dtype in AXES["dtype"].choices),
    *(_value(f"{p} pairing", "pairing", p, {"output_pairing": p}) for p in AXES["pairing"].choices),
    _Trait(_WITH_K, lambda case: case.k_heads > 0, [{"k_heads": 2}]),
    _Trait("partial rotation", lambda case: case.partial, [{"rotary_dim": 0.5}]),
    _Trait(
        "rotating the end of a head",
        lambda c: c.rotary_start > 0,
        [{"rotary_dim": 0.5, "rotary_start": "end"}],
    ),
    _value("in place", "inplace", True),
    _value("out of place", "inplace", False),
    _value("the inverse rotation", "conjugate", True),
    _value("backward", "backward", True, {"inplace": False}),
    _Trait(
        "position ids", lambda case: case.positions != "sequence", [{"positions": "offset"}, *_BY_POSITION]
    ),
    _Trait(
        "several position axes",
        lambda case: case.sections != "none",
        [way | pairs | {"sections": "blocked"} for way in ({}, *_BY_POSITION) for pairs in ({}, _HALF)],
    ),
    *(_value(f"{kind} scaling", "scaling", kind, *_BY_POSITION) for kind in _SCALINGS),
    _value("heads-first tensors", "layout", "heads-first", *_RESULTS),
    _value("packed QKV", "layout", "packed-qkv", *_RESULTS),
    _value("a channel stride", "layout", "strided", *_RESULTS),
    _value("misaligned tensors", "layout", "misaligned", *_RESULTS),
)
TRAIT_NAMES = frozenset(trait.name for trait in _TRAITS)  # every run lists each of these that it lacks


def not_tested(grids: Sequence[Grid], plan: Sequence[Planned], scope: Scope) -> Iterator[tuple[str, str]]:
    """Features, then the run's grids, then suites: each as (why, what)."""
    cases = [planned.case for planned in plan if not planned.unsupported]
    tried = cases[:: 1 + len(cases) // _CASES_TRIED]
    names = {grid.name for grid in grids}
    for trait in _TRAITS if cases else ():
        if not any(map(trait.holds, cases)):
            others = (vary(case, **way) for case in tried for way in trait.ways)
            refusals = [scope.why_unsupported(case) for case in others if case and trait.holds(case)]
            # No case may have it at all: none without k has key heads, and none with a store runs backward.
            offered = all(scope.narrowed({axis: (value,)})[axis] for axis, value in trait.ways[0].items())
            keyless = trait.name == _WITH_K and not scope.takes_k
            lacking = keyless or not (refusals or offered)
            yield NOT_DECLARED if lacking else _why(refusals) or LEFT_OUT, trait.name
    covered = {planned.grid for planned in plan if not planned.unsupported}
    for grid in (grid for grid in grids if grid.name not in covered and not grid.steer):
        if grid.device == "gpu" != scope.device_kind or (grid.compiled and scope.interpreted):
            yield NEEDS_A_GPU, grid.name
        elif applies(grid, scope):
            refusals = refusals_of(grid, scope)
            # Without k, a grid of caches has no case at all, and so no refusal.
            if why := _why(refusals) if refusals or scope.takes_k else NOT_DECLARED:
                yield why, grid.name
    if not names.issuperset(grid.name for grid in load_suite("standard").grids):
        yield IN_ANOTHER_SUITE, _STANDARD


def not_among(cases: Sequence[Case], suites: Sequence[str]) -> dict[str, list[str]]:
    """What the cases of a stored run show that it did not test, for a file that does not say."""
    gaps = {LEFT_OUT: [trait.name for trait in _TRAITS if cases and not any(map(trait.holds, cases))]}
    return gaps if {"standard", "full"}.intersection(suites) else gaps | {IN_ANOTHER_SUITE: [_STANDARD]}


def unmet_needs(layers: Mapping[str, Sequence[Grid]], plan: Sequence[Planned], scope: Scope) -> list[str]:
    """What a model needs and the backend cannot do, each with the reason that it gives most often."""
    met, unmet = {need for planned in plan for need in planned.needs}, []
    for title, grids in layers.items():
        needs = dict.fromkeys(grid.need for grid in grids if applies(grid, scope))
        lacking = [need for need in needs if need not in met and need != title]
        for need in lacking if met.intersection(needs) else [title]:
            refusals = [r for grid in grids if grid.need == need for r in refusals_of(grid, scope) if r]
            unmet.append(f"{need} ({_commonest(refusals)})" if refusals else need)
    return unmet


def untested_values(asked: Sequence[tuple[str, Any]], plan: Sequence[Planned]) -> list[str]:
    """Of `--set` and `--case`. A value is lost where the backend lacks it, or where it has no effect."""
    supported = [planned.case for planned in plan if not planned.unsupported]
    return [
        axis_setting(axis, value)
        for axis, value in asked
        if supported and not any(has_value(all_axes(case), axis, value) for case in supported)
    ]


def flags_to_run(grids: Sequence[Grid], plan: Sequence[Planned], scope: Scope) -> str:
    """For a backend that supports no case: the fewest `--set` flags under which it is seen to take one."""
    remedies = dict.fromkeys(
        tuple((axis, own[0]) for axis, own in scope.axes.items() if own and getattr(case, axis) not in own)
        for case, *_ in plan
    )
    for remedy in sorted(filter(None, remedies), key=len)[:_REMEDIES_TRIED]:
        changed = [grid.with_axes({axis: (value,) for axis, value in remedy}) for grid in grids]
        if not all(planned.unsupported for planned in plan_of(changed, scope)):
            return " ".join(f"--set {axis_setting(*setting)}" for setting in remedy)
    return ""


def _commonest(refusals: Sequence[Refusal]) -> str:
    """Of those that came nearest: a form that it never takes says nothing about this need."""
    own = [refusal for refusal in refusals if not isinstance(refusal, OtherForm)]
    nearest = [refusal for refusal in refusals if isinstance(refusal, OutsideWhen)] or own or refusals
    return Counter(nearest).most_common(1)[0][0]


def _why(refusals: Sequence[Refusal | None]) -> str:
    """By the case that came nearest to being taken; empty if one is, or if there is no such case."""
    if None in refusals or not refusals:
        return ""
    if any(isinstance(refusal, Assumed) for refusal in refusals):
        return ""  # the assumption is listed by itself
    if any(isinstance(refusal, OutsideWhen) for refusal in refusals):
        return OUTSIDE_WHEN
    return NOT_DECLARED if all(isinstance(r, NotDeclared) for r in refusals) else BY_BACKEND
