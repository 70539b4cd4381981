"""A named set of axes to cross."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

Axes = Mapping[str, tuple[Any, ...]]
MAX_CASES = 1_000_000


@dataclass(frozen=True)
class Grid:
    """docs/suites.md describes the options that a suite file can set."""

    name: str
    axes: Axes
    sample: int | None = None  # draw only so many cases, from what the backend supports
    _: KW_ONLY
    budget: int | None = None  # with it, the sample covers each three values, in so many elements in all
    # The axes that a kernel's constants add to, each up to its value here.
    steer: Mapping[str, int] = field(default_factory=dict)
    each: str = ""  # an axis, of which each value gets a sample of its own
    device: str | None = None  # "cpu" or "gpu": leave the grid out on the other kind
    compiled: bool = False  # leave the grid out for an interpreted backend
    only: str | None = None  # "functions", "modules", or "configs" for whatever reads one
    prefer: Mapping[str, Any] = field(default_factory=dict)  # for open axes, where the backend can
    need: str = ""  # what a model needs; the run is incomplete unless a grid that stands for it has a case
    spare: bool = False  # leave the grid out if an earlier one has met its need
    origin: str = field(default="", compare=False)
    seed: str = ""  # in place of a name that was taken from a path: moving a file must not change its cases

    @property
    def size(self) -> int:
        if self.steer and self.sample:
            return self.sample
        crossed = math.prod(len(values) for values in self.axes.values())
        return min(crossed, (self.sample or crossed) * len(self.axes.get(self.each, [0])))

    def with_axes(self, axes: Axes) -> "Grid":
        # Parameters belong to the scaling that they came with.
        stale = {"scaling_parameters"} if "scaling" in axes else set()
        kept = {axis: values for axis, values in self.axes.items() if axis not in stale}
        steer = {axis: largest for axis, largest in self.steer.items() if axis not in axes}
        return replace(self, axes={**kept, **axes}, steer=steer)
