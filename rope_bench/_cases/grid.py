"""A named set of axes to cross."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Axes = Mapping[str, tuple[Any, ...]]
MAX_CASES = 1_000_000


@dataclass(frozen=True)
class Grid:
    name: str
    axes: Axes
    sample: int | None = None  # draw only so many cases, from what the backend supports
    device: str | None = None  # "cpu" or "gpu": leave the grid out on the other kind
    prefer: Mapping[str, Any] = field(default_factory=dict)  # for open axes, where the backend can
    origin: str = field(default="", compare=False, repr=False)
    # For the sample, in place of a name that was taken from a path: moving a file must not change its cases.
    seed: str = field(default="", repr=False)
    compiled: bool = field(default=False, repr=False)  # leave the grid out for an interpreted backend
    distinct_axes: bool = field(default=False, repr=False)  # scatter positions that agree on every axis
    each: str = field(default="", repr=False)  # an axis, of which each value gets a sample of its own

    @property
    def size(self) -> int:
        crossed = math.prod(len(values) for values in self.axes.values())
        return min(crossed, (self.sample or crossed) * len(self.axes.get(self.each, [0])))

    def with_axes(self, axes: Axes) -> "Grid":
        # Parameters belong to the scaling that they came with.
        stale = {"scaling_parameters"} if "scaling" in axes else set()
        kept = {axis: values for axis, values in self.axes.items() if axis not in stale}
        return replace(self, axes={**kept, **axes})
