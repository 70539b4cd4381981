"""A few of a grid's cases, which show each two of its values together."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rope_bench._cases.case import Case, stage_work
from rope_bench._cases.grid import Axes
from rope_bench._cases.positions import axes_agree
from rope_bench._cases.resolve import Impossible, resolve, vary
from rope_bench._cases.scope import Scope

_CANDIDATES_PER_CASE = 3
_DRAWS_PER_CASE = 100
_MIN_DRAWS = 3000
_MOST_TOKENS_LOOKED_AT = 2**24  # planning comes before the check that a case fits in memory
# The work that the stages may add to a whole sample, and to one case of any sample.
_STAGE_WORK, _LEAST_STAGE_WORK = {"cpu": 2**27, "gpu": 2**29}, 2**20


def possible(combinations: Iterable[Mapping[str, Any]]) -> Iterator[Case]:
    for values in combinations:
        try:
            yield resolve(values)
        except Impossible:
            continue


def shuffled(axes: Axes, seed: str, wanted: int = 0) -> Iterator[dict[str, Any]]:
    """Combinations in random order: each once if they are few, otherwise drawn without end."""
    # random() is the one method whose sequence Python promises to keep.
    draw = random.Random(seed).random
    if math.prod(map(len, axes.values())) <= max(wanted, _MIN_DRAWS):
        for values in sorted(itertools.product(*axes.values()), key=lambda _: draw()):
            yield dict(zip(axes, values, strict=True))
        return
    while True:
        yield {axis: values[int(draw() * len(values))] for axis, values in axes.items()}


def with_distinct_axes(case: Case, scope: Scope) -> Case:
    """Position axes that all agree would hide a pair that follows the wrong one."""
    if case.batch * case.seq > _MOST_TOKENS_LOOKED_AT or not axes_agree(case):
        return case
    kind = "shared" if case.arguments == "expanded-positions" else "scattered"
    others = (vary(case, positions=kind, seq=case.seq + more) for more in range(4))
    distinct = (other for other in others if other and scope.supports(other) and not axes_agree(other))
    return next(distinct, case)


def sampled(seed: str, listed: Axes, limit: int, scope: Scope) -> list[Case]:
    """Supported cases that cover each value, then each two values together, as far as `limit` allows."""
    axes = scope.narrowed(dict(sorted(listed.items())))
    varied = [axis for axis, values in axes.items() if len(set(values)) > 1]
    candidates: dict[Case, list[tuple[str, Any]]] = {}
    most_work = max(_STAGE_WORK[scope.device_kind] // limit, _LEAST_STAGE_WORK)
    for values in itertools.islice(shuffled(axes, seed, limit), max(limit * _DRAWS_PER_CASE, _MIN_DRAWS)):
        try:
            case = resolve(values)
        except Impossible:
            continue
        if scope.supports(case) and stage_work(case) <= most_work:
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
    count = min(limit, max(1, len(chosen), math.ceil(limit * share)))
    return list(chosen | dict.fromkeys(candidates))[:count]
