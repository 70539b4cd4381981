"""The cases that a run asks for: suites, models, settings and single cases."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any, Literal

from rope_bench._cases import models
from rope_bench._cases.case import ROPE_AXES, Case, all_axes
from rope_bench._cases.grid import Axes, Grid
from rope_bench._cases.model_source import ModelSource, fetch_model
from rope_bench._cases.planning import refuse_impossible
from rope_bench._cases.sampling import possible
from rope_bench._cases.spelling import parse_setting
from rope_bench._cases.suite import builtin_suites, load_suite, refuse_oversized
from rope_bench._errors import UsageError

Command = Literal["verify", "perf"]
_DEFAULT_SUITES = {"verify": "standard", "perf": "workloads"}
_SPELLED = "--case"
# A printed case leaves out the axes that have their defaults, which need not be a backend's first choices.
_UNSPOKEN = {a: v for a, v in all_axes(Case()).items() if a not in ("source", "rotary_dim", "output_pairing")}


@dataclass(frozen=True)
class Selection:
    """The cases that were asked for."""

    names: list[str]
    grids: list[Grid]
    ids: frozenset[str] = frozenset()  # if any, only these cases of the grids
    remarks: list[str] = field(default_factory=list)
    # What was asked for by name, and so must not be left out in silence.
    values: list[tuple[str, Any]] = field(default_factory=list)
    layers: dict[str, list[Grid]] = field(default_factory=dict)  # of each part or layer type of a model
    unread: list[str] = field(default_factory=list)  # the parts of a model that no case covers
    verified_ropes: tuple[Case, ...] = ()  # for a timing: those that the `verify` before it stated

    @property
    def stated(self) -> tuple[Case, ...]:
        """Each RoPE that a model or a spelled-out case states, as a case that has nothing else."""
        if self.verified_ropes and not self.layers:
            return self.verified_ropes
        grids = [*chain(*self.layers.values()), *(grid for grid in self.grids if grid.origin == _SPELLED)]
        axes = (*ROPE_AXES, "pairing", "output_pairing", "conjugate", "sections")
        ropes = (
            {axis: grid.axes[axis][0] for axis in axes if axis in grid.axes}
            for grid in grids
            if not grid.only
        )
        return tuple(dict.fromkeys(possible({"source": "angles"} | rope for rope in ropes)))


def parse_settings(texts: Iterable[str]) -> Axes:
    """An axis that is set twice takes the values of both."""
    axes: dict[str, tuple[Any, ...]] = {}
    for axis, values in map(parse_setting, texts):
        axes[axis] = axes.get(axis, ()) + values
    return axes


def select(
    command: Command,
    suites: Sequence[str | os.PathLike[str]] = (),
    model_sources: Sequence[ModelSource] = (),
    settings: Axes | None = None,
    cases: Sequence[str] = (),
) -> Selection:
    spelled = [case for case in cases if "=" in case]
    ids = frozenset(cases) - frozenset(spelled)
    if spelled and (ids or suites or model_sources):
        raise UsageError("a case that is spelled out needs no suite, model or case id beside it")
    names, remarks, settings = [], list[str](), settings or {}
    grids = [
        Grid("case", parse_settings(text.split()), prefer=_UNSPOKEN, origin=_SPELLED) for text in spelled
    ]
    asked = [*(grid.axes for grid in grids), settings]
    values = [(axis, value) for axes in asked for axis in axes for value in settings.get(axis, axes[axis])]
    layers: dict[str, list[Grid]] = {}
    unread: list[str] = []
    if not (suites or spelled or model_sources):
        suites = [_DEFAULT_SUITES[command]]
    for suite in (load_suite(str(name)) for name in suites):
        names.append(suite.name)
        grids += suite.grids
        unread += suite.unread
    for name, model in map(fetch_model, model_sources):
        name = _unused_name(name, names)
        unread += models.model_gaps(name, model, pairing_is_set="pairing" in settings)
        names.append(name)
        remarks += models.describe_model(name, model)
        for title, own in models.model_grids(name, model, command).items():
            # A grid with no need of its own stands for the layer as a whole.
            seeded = [replace(g, seed=str(n), need=g.need or title) for n, g in enumerate(own)]
            layers[title] = [grid.with_axes(settings) for grid in seeded]
            grids += seeded
    refuse_oversized(changed := [grid.with_axes(settings) for grid in grids])
    # The built-in suites skip this check, as the tests make it for them.
    trusted = {"", *(f"suite {name}" for name in builtin_suites())}
    for grid, with_settings in zip(grids, changed, strict=True):
        if grid.origin.lower() not in trusted:
            try:
                refuse_impossible([grid])
            except UsageError:  # settings may rule out some of a grid's values, or make them possible
                refuse_impossible([with_settings])
    if settings:
        refuse_impossible(changed, settings)
    return Selection(names, changed, ids, remarks, list(dict.fromkeys(values)), layers, unread)


def _unused_name(name: str, taken: Sequence[str]) -> str:
    """Checkpoints often share a name, and coverage is counted by name."""
    numbered = (f"{name} ({number})" for number in count(2))
    return next(candidate for candidate in chain([name], numbered) if candidate not in taken)
