"""What was asked for by name, but is in no case that a backend supports."""

from collections.abc import Callable, Sequence

from rope_bench._cases.case import all_axes
from rope_bench._cases.grid import Grid
from rope_bench._cases.planning import Planned
from rope_bench._cases.resolve import has_value
from rope_bench._cases.selection import Selection
from rope_bench._wording import axis_setting


def untested_values(selection: Selection, plan: Sequence[Planned]) -> list[str]:
    """Of `--set` and `--case`. A value is lost where the backend lacks it, or where it has no effect."""
    supported = [planned.case for planned in plan if not planned.unsupported]
    return [
        axis_setting(axis, value)
        for axis, value in selection.values
        if supported and not any(has_value(all_axes(case), axis, value) for case in supported)
    ]


def untested_layers(
    selection: Selection, plan: Sequence[Planned], plan_of: Callable[[Sequence[Grid]], list[Planned]]
) -> list[str]:
    """A model's layer types. One whose cases all belong to an earlier grid is planned again, alone."""
    covered = {planned.grid for planned in plan if not planned.unsupported}
    return [
        title
        for title, grids in selection.layers.items()
        if covered
        and covered.isdisjoint(grid.name for grid in grids)
        and all(planned.unsupported for planned in plan_of(grids))
    ]
