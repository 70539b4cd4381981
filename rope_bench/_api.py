"""`verify`, `perf`, `inspect` and their stored results, from Python."""

import functools
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from rope_bench._bindings.spec import loading_kernel
from rope_bench._cases.model_source import ModelSource
from rope_bench._cases.selection import Command
from rope_bench._cases.spelling import spelled_axes
from rope_bench._devices import DEFAULT_CACHE
from rope_bench._errors import Unavailable, UsageError
from rope_bench._reports.answers import answer_of
from rope_bench._reports.brief import Brief
from rope_bench._reports.briefing import brief_of
from rope_bench._reports.merged import Merged
from rope_bench._reports.verdict import missing_rows, verdict_of
from rope_bench._results.reading import flat_rows, read_run
from rope_bench._runs.gate import execute_in_turn
from rope_bench._runs.request import (
    DEFAULT_SECONDS,
    DEFAULT_TIMEOUT,
    AnyPath,
    Request,
    request_for,
    timing_after,
    timing_path,
)
from rope_bench._runs.run import execute


def verify(
    *backends: object,
    suite: AnyPath | Sequence[AnyPath] = (),
    model: ModelSource | None = None,
    declare: str | None = None,
    axes: Mapping[str, object] | None = None,
    device: str | None = None,
    arithmetic: str | None = None,
    angles: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    max_failures: int | None = None,
    isolate: bool = True,
    shard: str | None = None,
    known_failures: AnyPath | None = None,
    out: AnyPath | None = None,
) -> pd.DataFrame:
    """Check functions, modules, Backends or `-b` texts, and return one row for each case.

    Failures are rows, not exceptions. Raises Unavailable where the command would exit with 3.
    """
    return _run("verify", **locals())


def perf(
    *backends: object,
    suite: AnyPath | Sequence[AnyPath] = (),
    model: ModelSource | None = None,
    declare: str | None = None,
    axes: Mapping[str, object] | None = None,
    device: str | None = None,
    arithmetic: str | None = None,
    angles: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    isolate: bool = True,
    cache: str = DEFAULT_CACHE,
    seconds: float = DEFAULT_SECONDS,
    out: AnyPath | None = None,
) -> pd.DataFrame:
    """Check and time each workload, and return one row for each. The arguments are those of `verify`."""
    return _run("perf", **locals())


def check(
    *backends: object,
    suite: AnyPath | Sequence[AnyPath] = (),
    model: ModelSource | None = None,
    declare: str | None = None,
    axes: Mapping[str, object] | None = None,
    perf: bool = False,
    workload: AnyPath | Sequence[AnyPath] = (),
    device: str | None = None,
    arithmetic: str | None = None,
    angles: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    max_failures: int | None = None,
    isolate: bool = True,
    known_failures: AnyPath | None = None,
    out: AnyPath | None = None,
) -> Brief:
    """As `verify`, but return the object of `--json`. `perf` or `workload` then times those that passed.

    Only bad input raises: a kernel that cannot run gives an exit status of 3.
    """
    return _checked(**locals())


def _checked(perf: bool, workload: Any, out: AnyPath | None, **given: Any) -> Brief:
    request = _request("verify", **given)
    with tempfile.TemporaryDirectory() as folder:
        runs = [(request, path := Path(out) if out else Path(folder, "run.jsonl"))]
        if perf or workload:
            models, settings = _models(given["model"]), spelled_axes(given["axes"] or {})
            runs.append((timing_after(request, _several(workload), models, settings), timing_path(path)))
        merged = execute_in_turn(runs)
    return brief_of(merged, [path for _, path in runs[: len(merged.files)]] if out else ())


def inspect(
    before: object,
    after: object,
    *,
    positions: object = None,
    model: ModelSource | None = None,
    order: str = "bshd",
    part: str | None = None,
    head_dim: int | None = None,
    shape: Sequence[int] = (),
    dtype: object = None,
    out: AnyPath | None = None,
) -> pd.DataFrame:
    """Judge q or k from before and after its rotation, as arrays, tensors or files. Returns one row.

    With no model, the row says which RoPE it is. Raises Unavailable if the recording cannot tell.
    """
    from rope_bench._recordings.files import Raw
    from rope_bench._recordings.of_dumps import inspect_dump

    options: dict[str, Any] = {"positions": positions, "model": model, "order": order, "part": part}
    raw = Raw(shape, str(dtype or ""))
    return _inspected(
        functools.partial(inspect_dump, before, after, head_dim=head_dim, raw=raw, **options), out
    )


def inspect_model(
    model: Any, *, config: ModelSource | None = None, out: AnyPath | None = None
) -> pd.DataFrame:
    """Check that a torch model rotates as its config says. Returns a row for each layer, q or k, and use.

    Raises Unavailable if nothing failed, but a use could not be recorded or a key could not be read.
    """
    from rope_bench._recordings.of_models import inspect_live

    return _inspected(functools.partial(inspect_live, model, config), out)


def _inspected(find: Callable[[], Any], out: AnyPath | None) -> pd.DataFrame:
    from rope_bench._runs.inspection import store

    with tempfile.TemporaryDirectory() as folder:
        store(find, path := Path(out) if out else Path(folder, "run.jsonl"))
        run = read_run(path)
    if (verdict := verdict_of([run])).exit_status == 3:
        raise Unavailable("; ".join([answer_of(run).headline, *verdict.problems]))
    return flat_rows([run])


def load_results(*paths: AnyPath, partial: bool = False) -> pd.DataFrame:
    """The rows of stored runs as one flat DataFrame. The shards of a run come back in that run's order.

    Raises UsageError if the files are not whole runs, unless `partial` asks for whatever rows they hold.
    """
    if not paths:
        raise UsageError("load_results needs at least one results file")
    runs = [read_run(Path(path)) for path in paths]
    if not partial:
        if reasons := missing_rows(runs):
            raise UsageError(f"{'; '.join(reasons)}. To load the rows that there are, pass partial=True")
        for problem in verdict_of(runs).problems:
            warnings.warn(problem, stacklevel=2)
    return flat_rows(runs)


def load_brief(*paths: AnyPath) -> Brief:
    """The object that `rope-bench report --json` gives for these stored runs."""
    if not paths:
        raise UsageError("load_brief needs at least one results file")
    files = list(map(Path, paths))
    return brief_of(Merged(list(map(read_run, files))), files)


def _several(given: Any) -> Any:
    return [given] if isinstance(given, str | PathLike) else given


def _models(model: ModelSource | None) -> list[ModelSource]:
    return [] if model is None else [model]


def _request(command: Command, backends: Any, suite: Any, model: Any, axes: Any, **options: Any) -> Request:
    if loading_kernel.get():
        raise UsageError(
            f"a kernel's module calls rope_bench.{command} when it is imported; "
            'put the call under `if __name__ == "__main__":`'
        )
    flat = [one for given in backends for one in (given if isinstance(given, list | tuple) else [given])]
    if backends and not flat:
        raise UsageError("the list of backends is empty")
    return request_for(command, flat, _several(suite), _models(model), spelled_axes(axes or {}), **options)


def _run(command: Command, out: AnyPath | None, **given: Any) -> pd.DataFrame:
    request = _request(command, **given)
    with tempfile.TemporaryDirectory() as folder:
        execute(request, path := Path(out) if out else Path(folder, "run.jsonl"))
        run = read_run(path)
    # An empty frame would pass every `(rows.status == "pass").all()`.
    if (verdict := verdict_of([run], whole=False)).exit_status == 3:
        reasons = [f"{record.backend}: {record.unavailable}" for record in run.backends if record.unavailable]
        raise Unavailable("; ".join([verdict.headline, *verdict.problems, *reasons]))
    for note in run.notes:
        warnings.warn(f"{note.backend}: {note.text}" if note.backend else note.text, stacklevel=3)
    return flat_rows([run])
