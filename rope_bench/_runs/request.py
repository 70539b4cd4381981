"""What a run is asked to do, checked before anything runs."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from rope_bench._cases import models
from rope_bench._cases.case import Case, all_axes
from rope_bench._cases.grid import Axes, Grid
from rope_bench._cases.planning import refuse_impossible
from rope_bench._cases.spelling import parse_setting
from rope_bench._cases.suite import builtin_suites, load_suite, refuse_oversized
from rope_bench._errors import UsageError, unknown_name
from rope_bench._plugin.spec import Spec
from rope_bench._runs.known_failures import KnownFailures
from rope_reference._bound import Angles, Arithmetic

Command = Literal["verify", "perf"]
DEFAULT_TIMEOUT = 60.0
DEFAULT_SECONDS = 0.5
_DEFAULT_SUITES = {"verify": "standard", "perf": "workloads"}
_MOST_DEFAULT_JOBS = 8
# A printed case leaves out the axes that have their defaults, which need not be a backend's first choices.
_UNSPOKEN = {a: v for a, v in all_axes(Case()).items() if a not in ("source", "rotary_dim", "output_pairing")}


@dataclass(frozen=True)
class Selection:
    """The cases that were asked for."""

    names: list[str]
    grids: list[Grid]
    ids: frozenset[str] = frozenset()  # if any, only these cases of the grids
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Request:
    command: Command
    specs: Sequence[Spec]
    selection: Selection
    device: str | None = None
    arithmetic: Any = None
    angles: Any = None
    timeout: float = DEFAULT_TIMEOUT
    max_failures: int | None = None
    isolate: bool = True
    jobs: int | None = None
    shard: tuple[int, int] = (1, 1)
    known_failures: KnownFailures = field(default_factory=KnownFailures)
    cache: str = "cold"
    seconds: float = DEFAULT_SECONDS

    def __post_init__(self) -> None:
        choices = {"arithmetic": get_args(Arithmetic), "angles": get_args(Angles), "cache": ("cold", "warm")}
        for name, known in choices.items():
            if (value := getattr(self, name)) is not None and value not in known:
                raise unknown_name(name, value, known)
        for name in ("timeout", "max_failures", "jobs", "seconds"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UsageError(f"{name.replace('_', '-')} must be above 0, not {value}")

    @property
    def worker_count(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return (self.jobs or min(cores or 1, _MOST_DEFAULT_JOBS)) if self.isolate else 1

    @property
    def plan_hash(self) -> str:
        """Equal for the shards of one run, and for a run and its resumption."""
        labels = [spec.label for spec in self.specs]
        asked = self.command, labels, self.selection.grids, sorted(self.selection.ids), self.cache
        return hashlib.sha256(repr((asked, self.arithmetic, self.angles)).encode()).hexdigest()[:16]


def parse_shard(text: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text or "1/1")
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"a shard is I/N with I from 1 to N, such as 2/4, not {text!r}")
    return int(match[1]), int(match[2])


def parse_settings(texts: Iterable[str]) -> Axes:
    """An axis that is set twice takes the values of both."""
    axes: dict[str, tuple[Any, ...]] = {}
    for axis, values in map(parse_setting, texts):
        axes[axis] = axes.get(axis, ()) + values
    return axes


def select(
    command: Command,
    suites: Sequence[str | os.PathLike[str]] = (),
    model_sources: Sequence[str | os.PathLike[str] | Mapping[str, Any]] = (),
    settings: Axes | None = None,
    cases: Sequence[str] = (),
) -> Selection:
    spelled = [case for case in cases if "=" in case]
    ids = frozenset(cases) - frozenset(spelled)
    if spelled and (ids or suites or model_sources):
        raise UsageError("a case that is spelled out needs no suite, model or case id beside it")
    names, remarks = [], list[str]()
    grids = [
        Grid("case", parse_settings(text.split()), prefer=_UNSPOKEN, origin="--case") for text in spelled
    ]
    for suite in (
        load_suite(str(name))
        for name in suites or [_DEFAULT_SUITES[command]] * (not spelled and not model_sources)
    ):
        names.append(suite.name)
        grids += suite.grids
    for source in model_sources:
        name, config = ("model", source) if isinstance(source, Mapping) else models.fetch_config(str(source))
        model = models.understood(name, config)
        names.append(name)
        remarks += models.describe_model(name, model)
        grids += models.model_grids(name, model, command)
    refuse_oversized(changed := [grid.with_axes(settings or {}) for grid in grids])
    # The tests hold the built-in suites to this.
    trusted = {"", *(f"suite {name}" for name in builtin_suites())}
    for grid, with_settings in zip(grids, changed, strict=True):
        if grid.origin.lower() not in trusted:
            _refuse_unless_either_is_possible(grid, with_settings)
    if settings:
        refuse_impossible(changed, settings)
    return Selection(names, changed, ids, remarks)


def _refuse_unless_either_is_possible(grid: Grid, with_settings: Grid) -> None:
    """Settings may rule out some of a grid's values, or make them possible."""
    with contextlib.suppress(UsageError):
        return refuse_impossible([grid])
    return refuse_impossible([with_settings])
