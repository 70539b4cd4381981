"""What a run is asked to do, checked before anything runs."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, get_args

from rope_bench._bindings.declaration import parse_options
from rope_bench._bindings.spec import Spec, installed_libraries, parse_specs
from rope_bench._cases.grid import Axes
from rope_bench._cases.model_source import ModelSource
from rope_bench._cases.selection import Command, Selection, select
from rope_bench._devices import CACHES, DEFAULT_CACHE
from rope_bench._errors import UsageError
from rope_bench._paths import is_file, typed_path
from rope_bench._results.records import METHOD
from rope_bench._runs.known_failures import KnownFailures
from rope_reference._bound import Angles, Arithmetic

AnyPath = str | os.PathLike[str]
DEFAULT_TIMEOUT = 60.0
DEFAULT_SECONDS = 0.5
_MOST_DEFAULT_JOBS = 8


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
    cache: str = DEFAULT_CACHE
    seconds: float = DEFAULT_SECONDS

    def __post_init__(self) -> None:
        choices = {"arithmetic": get_args(Arithmetic), "angles": get_args(Angles), "cache": CACHES}
        for name, known in choices.items():
            if (value := getattr(self, name)) is not None and value not in known:
                raise UsageError.unknown(name, value, known)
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
        selection, labels = self.selection, [spec.label for spec in self.specs]
        grids = [
            [getattr(grid, part.name) for part in fields(grid) if part.name != "origin"]
            for grid in selection.grids
        ]
        timing = (self.cache, METHOD) if self.command == "perf" else None
        asked = self.command, labels, grids, sorted(selection.ids), timing, self.arithmetic, self.angles
        return hashlib.sha256(repr(asked).encode()).hexdigest()[:16]


def request_for(
    command: Command,
    backends: Sequence[object],
    suites: Sequence[AnyPath],
    models: Sequence[ModelSource] = (),
    settings: Axes | None = None,
    cases: Sequence[str] = (),
    shard: str | None = None,
    known_failures: AnyPath | None = None,
    declare: str | None = None,
    **options: Any,
) -> Request:
    """From arguments as a user gives them."""
    specs = parse_specs(backends, options.get("isolate", True))
    if declare:
        if not backends:
            raise UsageError("--declare needs a function or a module to declare it for; name one with -b")
        specs = [replace(spec, declared=(*parse_options(declare).items(),)) for spec in specs]
    if command == "perf" and models and not backends:
        specs += installed_libraries()
    selection = select(command, suites, models, settings, cases)
    options["shard"] = _parse_shard(shard)
    if known_failures:
        options["known_failures"] = KnownFailures.load(Path(known_failures))
    return Request(command=command, specs=specs, selection=selection, **options)


def timing_after(
    verify: Request, workloads: Sequence[AnyPath], models: Sequence[ModelSource], settings: Axes
) -> Request:
    """What `perf` would time with those models and settings; or else `workloads`: suites, or single cases."""
    if verify.shard[1] > 1:
        raise UsageError("a shard cannot show that a kernel passes, so it cannot go on to time it")
    cases = [str(text) for text in workloads if "=" in str(text) and not is_file(typed_path(str(text)))]
    suites = [name for name in workloads if name not in cases]
    if suites and cases:
        raise UsageError("the workloads are either suites or cases that are spelled out, not both")
    selection = select("perf", suites, cases=cases) if workloads else select("perf", (), models, settings)
    # A fixed RoPE, and a module's pairing, stay what they were verified as.
    selection = replace(selection, verified_ropes=verify.selection.stated)
    return replace(verify, command="perf", selection=selection)


def timing_path(verified: Path, resume: bool = False) -> Path:
    """Beside the results of `verify`. One that is taken is refused now, before that run spends its time."""
    path = verified.parent / f"{verified.stem}-perf{verified.suffix}"
    if is_file(path) and path.stat().st_size and not resume:
        raise UsageError(f"{path}, where the times would go, already exists; choose another --out")
    return path


def _parse_shard(text: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text or "1/1")
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"a shard is I/N with I from 1 to N, such as 2/4, not {text!r}")
    return int(match[1]), int(match[2])
